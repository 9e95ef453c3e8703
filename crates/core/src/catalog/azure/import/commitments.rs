//! Reads reservations and savings plans. The CLI prints a savings plan's properties beside its name,
//! and everything else has them under `properties`.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde_json::Value;

use super::{
    Diagnostics, Export,
    export::{field, list, number, property, text},
};
use crate::{
    api::commitments::{Holding, ReservedInstances, SavingsPlan, Term},
    catalog::azure::{Size, region_name},
    model::{
        Text,
        price::{Percent, Price},
    },
};

/// Which commitments are this cluster's.
pub struct Owner<'a> {
    pub region: &'a str,
    pub subscription: Option<&'a str>,
    pub resource_group: Option<&'a str>,
    pub share: Option<Percent>,
    pub currency: &'a str,
    pub now: Timestamp,
}

/// Why a row does not become an entry.
enum Rejection {
    /// The reason follows a count in a note.
    LeftOut(&'static str),
    /// The row lacks this field, or has a useless value in it.
    Broken(&'static str),
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), Rejection> {
    if holds { Ok(()) } else { Err(Rejection::LeftOut(otherwise)) }
}

fn text_of<'a>(row: &'a Value, name: &str) -> &'a str {
    property(row, name).as_str().unwrap_or_default()
}

/// The `subscriptions`, `resourceGroups` or `managementGroups` that a commitment is confined to. A
/// shared one has none.
fn scopes<'a>(row: &'a Value, kind: &str) -> Vec<&'a str> {
    let details = property(row, "appliedScopeProperties");
    let scopes = property(row, "appliedScopes").as_array().into_iter().flatten();
    let scopes = scopes.chain(list(details, "appliedScopes")).filter_map(Value::as_str);
    let fields = ["subscriptionId", "resourceGroupId", "managementGroupId"];
    let paths = scopes.chain(fields.map(|name| text(details, name)));
    let id =
        |path| str::split(path, '/').skip_while(|part| !part.eq_ignore_ascii_case(kind)).nth(1);
    paths.filter_map(id).collect()
}

fn holding(row: &Value, owner: &Owner) -> Result<Holding, Rejection> {
    let state = text_of(row, "provisioningState");
    require(state != "Expired", "expired")?;
    if state.is_empty() {
        return Err(Rejection::Broken("provisioningState"));
    }
    require(state == "Succeeded", "not active")?;
    let moment = |name| text_of(row, name).parse::<Timestamp>().ok();
    let day = || format!("{}T00:00:00Z", text_of(row, "expiryDate")).parse().ok();
    let expires =
        moment("expiryDateTime").or_else(day).ok_or(Rejection::Broken("expiryDateTime"))?;
    require(owner.now < expires, "expired")?;
    let applies = |kind, own: Option<&str>| {
        let scopes = scopes(row, kind);
        scopes.is_empty()
            || own.is_none_or(|own| scopes.iter().any(|it| it.eq_ignore_ascii_case(own)))
    };
    require(applies("subscriptions", owner.subscription), "for another subscription")?;
    require(applies("resourceGroups", owner.resource_group), "for another resource group")?;
    let names = [text_of(row, "displayName"), text(row, "name")];
    let written = |moment: Timestamp| Text::from(format!("{moment:.0}"));
    Ok(Holding {
        name: names.into_iter().find(|it| !it.is_empty()).map(|it| it.chars().take(100).collect()),
        share: owner.share.map(|share| share.to_string().into()),
        starts: moment("benefitStartTime").filter(|start| owner.now < *start).map(written),
        expires: Some(written(expires)),
    })
}

fn reservation(row: &Value, owner: &Owner) -> Result<ReservedInstances, Rejection> {
    match text_of(row, "reservedResourceType") {
        "" => return Err(Rejection::Broken("reservedResourceType")),
        kind => require(kind == "VirtualMachines", "not for VMs")?,
    }
    let holding = holding(row, owner)?;
    match text(row, "location") {
        "" => return Err(Rejection::Broken("location")),
        location => require(region_name(location) == owner.region, "for another region")?,
    }
    let size = match text(field(row, "sku"), "name") {
        "" => return Err(Rejection::Broken("sku.name")),
        name => Size::all().iter().find(|size| size.name.eq_ignore_ascii_case(name)),
    };
    let is_fixed = text_of(row, "instanceFlexibility").eq_ignore_ascii_case("Off");
    Ok(ReservedInstances {
        instance_type: size.ok_or(Rejection::LeftOut("for an unknown size"))?.name.clone(),
        quantity: number(property(row, "quantity")).ok_or(Rejection::Broken("quantity"))? as u32,
        flexible: is_fixed.then_some(false),
        holding,
    })
}

fn savings_plan(row: &Value, owner: &Owner) -> Result<SavingsPlan, Rejection> {
    match text(field(row, "sku"), "name") {
        "" => return Err(Rejection::Broken("sku.name")),
        kind => require(kind.eq_ignore_ascii_case("Compute_Savings_Plan"), "not for VMs")?,
    }
    let holding = holding(row, owner)?;
    let commitment = property(row, "commitment");
    let amount = number(field(commitment, "amount"));
    let amount = amount.ok_or(Rejection::Broken("commitment.amount"))?;
    if text(commitment, "grain") != "Hourly" {
        return Err(Rejection::Broken("commitment.grain"));
    }
    require(
        text(commitment, "currencyCode") == owner.currency,
        "in another currency than the prices (export --prices with its currencyCode)",
    )?;
    let term = match text_of(row, "term") {
        "P1Y" => Term::P1Y,
        "P3Y" | "P5Y" => Term::P3Y,
        _ => return Err(Rejection::Broken("term")),
    };
    Ok(SavingsPlan { per_hour: Price::of_hour(amount), term, discount: None, holding })
}

/// `kind` has the entries' name, a property that only they have, and the command that prints them.
fn read<T>(
    export: &Export,
    [noun, telltale, command]: [&str; 3],
    owner: &Owner,
    entry: fn(&Value, &Owner) -> Result<T, Rejection>,
    diagnostics: &mut Diagnostics,
) -> Result<Vec<T>, String> {
    let file = &export.file;
    if export.is_incomplete() {
        return Err(format!(
            "{file}: the export is incomplete: its nextLink names a further page; add that page"
        ));
    }
    let mut entries = Vec::new();
    let mut left_out = BTreeMap::<_, usize>::new();
    let mut taken = Vec::new();
    let mut seen = BTreeSet::new();
    for (at, row) in export.rows(telltale, command)?.enumerate() {
        let id = text(row, "id").to_ascii_lowercase();
        let is_new = id.is_empty() || seen.insert(id);
        match require(is_new, "listed twice").and_then(|()| entry(row, owner)) {
            Ok(entry) => {
                entries.push(entry);
                taken.push(row);
            }
            Err(Rejection::LeftOut(why)) => *left_out.entry(why).or_default() += 1,
            Err(Rejection::Broken(name)) => {
                return Err(format!(
                    "{file}: entry {} has no usable {name}; pass the whole output of {command}",
                    at + 1
                ));
            }
        }
    }
    let mut parts = vec![format!("{} taken", entries.len())];
    parts.extend(left_out.iter().map(|(why, count)| format!("{count} left out as {why}")));
    diagnostics.notes.push(format!("{file}: {noun}: {}", parts.join(", ")));
    let unchecked = [
        ("subscriptions", "subscription", owner.subscription, "pass --subscription to check that"),
        (
            "resourceGroups",
            "resource group",
            owner.resource_group,
            "pass --resource-group to check that",
        ),
        ("managementGroups", "management group", None, "remove their entries if it is not"),
    ];
    for (kind, scope, given, advice) in unchecked {
        let confined = taken.iter().filter(|row| !scopes(row, kind).is_empty()).count();
        if confined > 0 && given.is_none() {
            diagnostics.warnings.push(format!(
                "{file}: {confined} of the {noun} apply to one {scope} only, which is taken to be \
                 this cluster's; {advice}"
            ));
        }
    }
    Ok(entries)
}

pub fn reservations(
    export: &Export,
    owner: &Owner,
    diagnostics: &mut Diagnostics,
) -> Result<Vec<ReservedInstances>, String> {
    let kind = ["reservations", "reservedResourceType", "az reservations list"];
    read(export, kind, owner, reservation, diagnostics)
}

pub fn savings_plans(
    export: &Export,
    owner: &Owner,
    diagnostics: &mut Diagnostics,
) -> Result<Vec<SavingsPlan>, String> {
    let kind = ["savings plans", "commitment", "az billing-benefits savings-plan list"];
    read(export, kind, owner, savings_plan, diagnostics)
}
