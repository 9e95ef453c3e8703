//! Whether cluster-autoscaler would launch nodes for the same pods.

use jiff::{SignedDuration, Timestamp};
use karpenter_capi_core::{
    api::kind::GroupKind,
    capi::inventory::text,
    model::brief_list,
    state::{
        index::Index,
        pod::{PodRow, Stage},
    },
};
use serde_json::Value;

use super::{Reading, case::ClusterState, finding::Finding, pools};

const NAME: &str = "cluster-autoscaler";
const NODE_GROUP: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group";
/// cluster-autoscaler writes its status about every ten seconds while it runs.
const MAX_STATUS_AGE: SignedDuration = SignedDuration::from_mins(5);

/// The annotation is written like `2026-09-15 04:05:52.35 +0000 UTC`.
fn last_updated(metadata: &Value) -> Option<Timestamp> {
    let mut parts =
        text(&metadata["annotations"]["cluster-autoscaler.kubernetes.io/last-updated"])?.split(' ');
    format!("{}T{}{}", parts.next()?, parts.next()?, parts.next()?).parse().ok()
}

fn is_autoscaler(pod: &PodRow) -> bool {
    let labels =
        ["app", "k8s-app", "app.kubernetes.io/name"].map(|key| pod.identity.labels.value(key));
    let is_named =
        labels.into_iter().flatten().chain([pod.owner.as_str()]).any(|name| name.ends_with(NAME));
    is_named && pod.stage != Stage::Finished && pod.deleted.is_none()
}

/// Evidence that cluster-autoscaler runs. If it runs in the management cluster, only the metadata
/// of its status ConfigMap shows that.
pub fn evidence_of_running(
    index: &Index,
    status: Option<&Value>,
    now: Timestamp,
) -> Option<String> {
    if status.and_then(last_updated).is_some_and(|at| now.duration_since(at) < MAX_STATUS_AGE) {
        return Some(format!("ConfigMap kube-system/{NAME}-status is fresh"));
    }
    index.pods.iter().find(|(_, pod)| is_autoscaler(pod)).map(|(key, _)| format!("pod {key}"))
}

/// The MachineDeployments and MachineSets that are annotated for cluster-autoscaler.
fn node_groups(case: &ClusterState) -> Vec<String> {
    let Some(cluster) = case.cluster() else { return Vec::new() };
    let members = [GroupKind::machine_deployment(), GroupKind::machine_set()]
        .map(|kind| cluster.members(&kind));
    let groups = members.into_iter().flatten().filter(|group| {
        // A MachineSet inherits its MachineDeployment's annotations.
        group.metadata.controller().is_none_or(|owner| owner.kind != "MachineDeployment")
            && ["min", "max"]
                .iter()
                .all(|end| group.metadata.annotations.contains(&format!("{NODE_GROUP}-{end}-size")))
    });
    groups.map(|group| group.title()).collect()
}

pub fn check(case: &ClusterState) -> Vec<Finding> {
    let groups = brief_list(node_groups(case));
    let fix = format!(
        "stop it, or remove the annotation {NODE_GROUP}-min-size; `run --dry-run` can run beside it"
    );
    let status = match &case.autoscaler_status {
        Some(Reading::Found(status)) => Some(status),
        _ => None,
    };
    let evidence = evidence_of_running(case.index(), status, case.now);
    let finding = match (evidence, &case.autoscaler_status) {
        (Some(sign), _) if groups.is_empty() => Finding::warning(
            format!(
                "it runs ({sign}), and if it scales any nodes of this cluster, both launch for \
                 the same pods"
            ),
            "stop it, unless it serves another cluster, or only pods that no NodePool takes",
        ),
        (Some(sign), _) => Finding::failed(
            format!("it runs ({sign}) and scales {groups}, so both launch nodes for the same pods"),
            fix,
        ),
        (None, None) if groups.is_empty() => {
            Finding::not_checked("it is not in the files, but it may still be running")
        }
        (None, None | Some(Reading::Unknown(_))) if !groups.is_empty() => Finding::warning(
            format!("if it runs, it scales {groups}, and both launch nodes for the same pods"),
            fix,
        ),
        (None, Some(Reading::Unknown(why))) => {
            Finding::not_checked(format!("cannot read its status: {why}"))
        }
        (None, _) => pools::workload_unreadable(case)
            .unwrap_or_else(|| Finding::passed("there is no sign of it")),
    };
    vec![finding]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_status_counts_only_while_it_is_fresh() {
        let mut case = ClusterState::example("", "2026-09-15T04:10:00Z");
        let cases = [
            ("04:05:52.354884346 +0000 UTC", true),
            ("06:09:00 +0200 CEST", true),
            ("04:04:00 +0000 UTC", false),
        ];
        for (time, is_alive) in cases {
            let time = format!("2026-09-15 {time}");
            let annotations = json!({"cluster-autoscaler.kubernetes.io/last-updated": time});
            case.autoscaler_status = Some(Reading::Found(json!({"annotations": annotations})));
            assert_eq!(check(&case)[0].fix().is_some(), is_alive, "{time}");
        }
    }
}
