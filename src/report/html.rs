//! A plan as one page that needs no network and no script.

use karpenter_capi_core::model::{
    names::NamespacedName,
    quantity::{CPU, MEMORY, Resources},
};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{NewNode, Report, counted};

const STYLE: &str = include_str!("page.css");

/// The replicas of one workload share a colour.
fn hue(pod: &NamespacedName) -> u32 {
    let workload = pod.name().rsplit_once('-').map_or(pod.name(), |(workload, _)| workload);
    workload
        .bytes()
        .fold(7u32, |hash, byte| hash.wrapping_mul(131).wrapping_add(byte.into()))
        .wrapping_mul(137)
        % 360
}

fn bar(node: &NewNode, resource: &str) -> Markup {
    let pods: f64 = node.pod_requests.iter().map(|requests| node.share(requests, resource)).sum();
    let total = node.share(node.requests, resource);
    let title =
        |pod, requests: &Resources| format!("{pod}: {} {resource}", requests.amount(resource));
    let daemons_style = format!("width:{:.2}%", (total - pods).max(0.0));
    let pod_style = |pod, requests: &Resources| {
        format!("width:{:.2}%;--hue:{}", node.share(requests, resource), hue(pod))
    };
    html! {
        .resource {
            span { (resource) }
            .bar {
                i.daemons style=(daemons_style) title="DaemonSets" {}
                @for (pod, requests) in node.pods.iter().zip(&node.pod_requests) {
                    i style=(pod_style(pod, requests)) title=(title(pod, requests)) {}
                }
            }
            span { (format!("{total:.0}%")) }
        }
    }
}

fn card(node: &NewNode) -> Markup {
    let extended = node.requests.keys().filter(|resource| resource.contains('/'));
    html! {
        article {
            header {
                h3 { (node.instance_type) }
                span { (node.price_per_hour) " / h" }
            }
            p {
                (node.node_pool) " · "
                @if !node.zone.is_empty() { (node.zone) " · " }
                (node.capacity_type)
            }
            @for resource in [CPU, MEMORY].into_iter().chain(extended.map(|name| name.as_str())) {
                (bar(node, resource))
            }
            details {
                summary { (counted(node.pods.len(), "pod")) }
                ul { @for pod in &node.pods { li style=(format!("--hue:{}", hue(pod))) { (pod) } } }
            }
        }
    }
}

fn pod_list<'a>(pods: impl Iterator<Item = &'a NamespacedName>) -> String {
    pods.map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

pub(super) fn page(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (PreEscaped(STYLE)) }
            }
            body { (body) }
        }
    };
    page.into_string() + "\n"
}

pub fn render(report: &Report) -> String {
    let body = html! {
        @if let Some(changes) = &report.changes {
            h1 { (changes.summary(report.currency)) }
            dl {
                @for (heading, entries) in changes.sections() {
                    dt { (heading) }
                    @for entry in entries { dd { (entry) } }
                }
            }
        }
        h1 { (report.summary()) }
        @for line in report.price_details() { p { (line) } }
        @for warning in &report.warnings { p.warning { (warning) } }
        @if !report.unschedulable.is_empty() {
            h2 { (counted(report.unschedulable.len(), "pod")) " cannot be placed" }
            dl {
                @for run in report.unschedulable_runs() {
                    dt { (pod_list(run.iter().map(|entry| entry.pod))) }
                    dd { (run[0].reason) }
                }
            }
        }
        main { @for node in &report.node_claims { (card(node)) } }
        @for sentence in report.learned_requests() { p { (sentence) } }
        @if let Some(heading) = report.pods_on_existing_nodes() {
            h2 { (heading) }
            dl {
                @for node in &report.existing_nodes {
                    dt { (node.name) }
                    dd { (pod_list(node.pods.iter().copied())) }
                }
            }
        }
    };
    page("karpenter-capi plan", body)
}
