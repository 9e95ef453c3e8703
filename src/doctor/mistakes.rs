//! Settings that are valid, and cannot be what was meant.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    api::{catalog::CapacityType, node_class::CapacityReservation},
    catalog::azure::Size,
    model::{
        Text, brief_list,
        budget::{DisruptionReason, next_opening},
        keys,
        quantity::Resources,
        requirement::{Expression, Operator},
    },
    state::{fact::Pool, pools::PoolView},
};

use super::{case::ClusterState, finding::Finding, pools};

/// The values that a label has on any size of the catalog, also on those that are left out.
fn known_values(view: &PoolView, key: &str) -> BTreeSet<Text> {
    if key == keys::CAPACITY_TYPE {
        let all = [CapacityType::OnDemand, CapacityType::Spot, CapacityType::Reserved];
        return all.map(|it| it.as_str().into()).into();
    }
    let mut values = BTreeSet::new();
    for set in &view.instance_type_sets {
        for size in set.instance_types.iter() {
            values.extend(size.labels.get(key).cloned());
            values.extend(size.offerings.iter().filter_map(|it| it.labels.get(key)).cloned());
        }
        if key == keys::INSTANCE_TYPE {
            values.extend(set.left_out.keys().cloned());
        }
        let left_out = set.left_out.keys().filter_map(|name| Size::named(name));
        values.extend(left_out.filter_map(|size| size.instance_type().labels.get(key).cloned()));
    }
    match key {
        keys::ARCH => values.extend(["amd64".into(), "arm64".into()]),
        keys::OS => values.extend(["linux".into(), "windows".into()]),
        _ => {}
    }
    values
}

fn unknown_values(pool: &Pool, view: &PoolView) -> Vec<Finding> {
    let mut findings = Vec::new();
    for requirement in &pool.spec.template.spec.requirements {
        let key = keys::canonical(&requirement.key);
        let is_listing = matches!(requirement.operator, Operator::In | Operator::NotIn);
        if !is_listing || !keys::describes_machine(key) || !view.requirements.contains(key) {
            continue;
        }
        let known = known_values(view, key);
        for value in
            requirement.values.iter().filter(|it| !known.is_empty() && !known.contains(*it))
        {
            let problem = format!("no node can have the value {value} that it lists for {key}");
            findings.push(match known.iter().find(|it| it.eq_ignore_ascii_case(value)) {
                Some(meant) => Finding::failed(problem, format!("write {meant}; case matters")),
                None => {
                    let mut nearest: Vec<_> = known.iter().collect();
                    nearest.sort_by_key(|it| strsim::levenshtein(it, value));
                    nearest.truncate(3);
                    Finding::warning(
                        problem,
                        format!("remove it, or write one such as {}", brief_list(nearest)),
                    )
                }
            });
        }
    }
    findings
}

fn unknown_limits(pool: &Pool, view: &PoolView) -> Vec<Finding> {
    let unknown = view.unknown_limits(&pool.spec.limits);
    unknown.into_iter().map(|limit| Finding::failed(limit.to_string(), limit.fix)).collect()
}

/// The smallest active budget wins, so a budget with a schedule cannot open what another keeps shut.
fn shut_window(case: &ClusterState, pool: &Pool) -> Option<Finding> {
    let budgets = pool.spec.budgets().ok()?;
    let is_shut = |reason: &DisruptionReason| {
        let own = || budgets.iter().filter(|it| it.applies_to(*reason));
        let is_meant_to_open = own().any(|it| it.window.is_some() && !it.allows_none());
        // A budget of 0 without a schedule may well be meant for good.
        let is_shut_for_good = own().any(|it| it.window.is_none() && it.allows_none());
        (is_meant_to_open || !is_shut_for_good)
            && next_opening(&budgets, *reason, case.now).is_none()
    };
    let reasons = brief_list(DisruptionReason::ALL.into_iter().filter(is_shut));
    if reasons.is_empty() {
        return None;
    }
    Some(Finding::failed(
        format!(
            "its budgets have a schedule, but never let a node go as {reasons}, since the smallest active budget wins"
        ),
        "give the budget of 0 a schedule that covers only the hours outside the window",
    ))
}

pub(super) fn of_pool(case: &ClusterState, pool: &Pool) -> Vec<Finding> {
    let mut findings = Vec::from_iter(shut_window(case, pool));
    if let Some(view) = pools::view(case, pool) {
        findings.extend(unknown_values(pool, &view));
        findings.extend(unknown_limits(pool, &view));
    }
    findings
}

/// Whether one of the pools can launch a node that meets all of `wanted`.
fn is_launched(case: &ClusterState, views: &[PoolView], wanted: &[Expression]) -> bool {
    views.iter().any(|view| {
        let mut narrowed = view.clone();
        narrowed.min_values.clear();
        for expression in wanted {
            narrowed.requirements.require(expression);
        }
        pools::cheapest(case, &narrowed, &Resources::default()).is_ok()
    })
}

fn of_capacity_reservation(
    case: &ClusterState,
    views: &[PoolView],
    reservation: &CapacityReservation,
) -> Option<Finding> {
    if reservation.id.to_ascii_lowercase().contains("/microsoft.capacity/") {
        return Some(Finding::failed(
            "its id is that of a Reserved Instance, which is a discount and holds no capacity",
            "list it under spec.reservations of an InstanceCatalog; this field takes a capacity reservation group",
        ));
    }
    let size = &reservation.instance_type;
    let mut wanted = vec![
        Expression::among(keys::INSTANCE_TYPE, [size.clone()]),
        Expression::among(keys::CAPACITY_TYPE, [CapacityType::Reserved.as_str()]),
    ];
    wanted
        .extend(reservation.zone.iter().map(|zone| Expression::among(keys::ZONE, [zone.clone()])));
    (!views.is_empty() && !is_launched(case, views, &wanted)).then(|| {
        Finding::warning(
            "no NodePool can launch into it, and it is paid for all the same",
            format!(
                "allow the capacity type reserved, {size} and its zone in a pool's requirements"
            ),
        )
    })
}

pub(super) fn of_reservations(case: &ClusterState) -> Vec<Finding> {
    let index = case.index();
    let views: Vec<_> = index.pools.values().filter_map(|pool| pools::view(case, pool)).collect();
    let mut findings = Vec::new();
    for (name, class) in &index.classes {
        let mut own = views.clone();
        own.retain(|view| view.labels.value(keys::NODE_CLASS) == Some(name));
        for (at, reservation) in class.spec.capacity_reservations.iter().enumerate() {
            let subject = format!("NodeClass {name}: spec.capacityReservations[{at}]");
            findings.extend(
                of_capacity_reservation(case, &own, reservation).map(|it| it.about(&subject)),
            );
        }
    }
    let group_of = |name: &str| Some(Size::named(name)?.flexibility()?.0);
    for reservation in
        index.catalogs_in_use().flat_map(|it| &it.reservations).filter(|_| !views.is_empty())
    {
        let size = &reservation.instance_type;
        let group = group_of(size).filter(|_| reservation.flexible != Some(false));
        let sets = views.iter().flat_map(|view| &view.instance_type_sets);
        let offered = sets.flat_map(|set| set.instance_types.iter()).map(|it| it.name.clone());
        let covered =
            offered.filter(|name| name == size || group.is_some() && group_of(name) == group);
        let wanted = [
            Expression::among(keys::INSTANCE_TYPE, covered.chain([size.clone()])),
            Expression::among(keys::CAPACITY_TYPE, [CapacityType::OnDemand.as_str()]),
        ];
        if !is_launched(case, &views, &wanted) {
            findings.push(Finding::warning(
                format!("no NodePool can launch a size that the reservation of {size} covers"),
                format!("allow {size} on demand in a pool, unless other VMs use the reservation"),
            ));
        }
    }
    findings
}

pub(super) fn unfinished_migration(case: &ClusterState) -> Option<Finding> {
    let nodes = case.index().nodes.values().map(|node| &node.metadata);
    let cordoned = nodes.filter(|node| node.annotations.contains(keys::MIGRATION));
    let names = brief_list(cordoned.map(|node| &node.name));
    (!names.is_empty()).then(|| {
        Finding::warning(
            format!("a migration has cordoned {names}, which take no new pods"),
            "unless it is running, finish it with `karpenter-capi migrate --retire`, or use --undo",
        )
    })
}
