//! Kinds and objects as kubectl takes them on its command line.

use karpenter_capi_core::api::kind::Kind;

fn short_name(kind: Kind) -> Option<&'static str> {
    Some(match kind {
        Kind::Pod => "po",
        Kind::Node => "no",
        Kind::Deployment => "deploy",
        Kind::ReplicaSet => "rs",
        Kind::StatefulSet => "sts",
        Kind::DaemonSet => "ds",
        Kind::PodDisruptionBudget => "pdb",
        Kind::ClusterAPINodeClass => "nodeclass",
        _ => return None,
    })
}

/// Reads a kind's name, its plural or its short name, in any case and with or without its group.
pub fn parse_kind(text: &str, among: &[Kind]) -> Result<Kind, String> {
    let word = text.split('.').next().unwrap_or_default();
    let is_named = |kind: &Kind| {
        let names = [kind.name(), kind.plural()].into_iter().chain(short_name(*kind));
        names.into_iter().any(|name| name.eq_ignore_ascii_case(word))
    };
    among.iter().copied().find(is_named).ok_or_else(|| {
        let names: Vec<_> = among.iter().map(|kind| kind.name().to_lowercase()).collect();
        format!("{text:?} is none of these kinds: {}", names.join(", "))
    })
}
