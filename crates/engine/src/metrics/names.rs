//! Every metric, without its prefix. Names and labels are released, and most are upstream Karpenter's.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Counter,
    Gauge,
    /// With its buckets' upper bounds.
    Histogram(&'static [f64]),
    Summary,
}

/// What a metric has a series for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Per {
    Cluster,
    Node,
    Pod,
    WaitingPod,
}

use Form::{Counter, Gauge, Summary};

const QUICK: Form =
    Form::Histogram(&[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0]);
const SLOW: Form = Form::Histogram(&[
    1.0, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 150.0, 300.0, 450.0, 600.0, 1200.0, 3600.0,
]);
const AGES: Form = Form::Histogram(&[
    900.0,
    3600.0,
    14_400.0,
    43_200.0,
    86_400.0,
    259_200.0,
    604_800.0,
    2_592_000.0,
]);
const SCORES: Form = Form::Histogram(&[0.1, 0.25, 0.33, 0.5, 1.0, 2.0, 5.0, 10.0]);

macro_rules! metrics {
    ($($per:ident { $($id:ident: $form:expr, $name:literal, [$($label:literal),*], $help:literal;)* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Metric { $($($id,)*)* }

        impl Metric {
            pub const ALL: &[Self] = &[$($(Self::$id,)*)*];

            pub fn definition(self) -> Definition {
                match self {
                    $($(Self::$id => Definition { per: Per::$per, form: $form, name: $name, labels: &[$($label),*], help: $help },)*)*
                }
            }
        }
    };
}

pub struct Definition {
    pub per: Per,
    pub form: Form,
    pub name: &'static str,
    /// Apart from those that name its node or pod.
    pub labels: &'static [&'static str],
    pub help: &'static str,
}

metrics! {
    Cluster {
        BuildInfo: Gauge, "build_info", ["version", "goarch"], "Always 1";
        FleetClusters: Gauge, "fleet_clusters", [], "Clusters that match the fleet's selector";
        Synced: Gauge, "cluster_state_synced", [], "1 if the watches are synced";
        UnsyncedTime: Gauge, "cluster_state_unsynced_time_seconds", [], "How long the watches have not been synced";
        NodeCount: Gauge, "cluster_state_node_count", [], "Nodes in the cluster";
        Active: Gauge, "cluster_active", [], "From the replica in charge: 1, or 0 while the Cluster is paused or out of sight";
        Utilization: Gauge, "cluster_utilization_percent", ["resource_type"], "What pods request of all nodes' allocatable";
        ClusterPrice: Gauge, "cluster_price_per_hour", ["part", "currency"], "The list price of all nodes whose size is known, ours or not, as compute, disks and licence";
        ClusterIdle: Gauge, "cluster_idle_per_hour", ["currency"], "The part of that price that no pod requests";
        ClusterSavings: Gauge, "cluster_savings_per_hour", ["source", "currency"], "What spot saves on the on-demand price, and how much of the list price commitments cover";
        NamespacePrice: Gauge, "namespaces_price_per_hour", ["workload_namespace", "currency"], "The shares of the 50 dearest namespaces, and of the rest together";
        CommitmentUnused: Gauge, "commitments_unused_percent", ["commitment"], "How much of this cluster's share of a commitment no node uses";
        DeletionAge: Gauge, "deletion_age_seconds", ["kind", "name"], "How long a NodeClaim, or a Machine without one, has been deleting";

        ClaimsCreated: Counter, "nodeclaims_created_total", ["reason", "nodepool", "min_values_relaxed"], "NodeClaims created";
        ClaimsTerminated: Counter, "nodeclaims_terminated_total", ["nodepool", "capacity_type", "zone"], "NodeClaims gone";
        ClaimTermination: SLOW, "nodeclaims_termination_duration_seconds", ["nodepool"], "From a claim's deletion until it is gone";
        InstanceTermination: SLOW, "nodeclaims_instance_termination_duration_seconds", ["nodepool"], "From a Machine's deletion until its claim is gone";
        ClaimsDisrupted: Counter, "nodeclaims_disrupted_total", ["reason", "nodepool", "capacity_type", "consolidation_policy", "termination_mode"], "NodeClaims that the controller deleted";
        ClaimsUnhealthy: Counter, "nodeclaims_unhealthy_disrupted_total", ["condition", "nodepool", "capacity_type", "image_id"], "NodeClaims deleted for repair";
        ClaimsByStage: Gauge, "nodeclaims_by_stage", ["nodepool", "stage"], "NodeClaims that are launching, registering, initializing, running or terminating";
        LaunchStage: SLOW, "nodeclaims_launch_stage_duration_seconds", ["nodepool", "stage"], "How long launching, registering and initializing took";
        LaunchFailures: Counter, "nodeclaims_launch_failures_total", ["nodepool", "reason", "error"], "Launches given up, with the cloud's error code where it is known";

        NodesCreated: Counter, "nodes_created_total", ["nodepool", "zone"], "Nodes registered";
        NodesTerminated: Counter, "nodes_terminated_total", ["nodepool", "zone"], "Nodes gone";
        NodesDrained: Counter, "nodes_drained_total", ["nodepool"], "Nodes drained";
        NodeTermination: Summary, "nodes_termination_duration_seconds", ["nodepool"], "From a Node's deletion until it is gone";
        NodeLifetime: AGES, "nodes_lifetime_duration_seconds", ["nodepool"], "How old Nodes were when they went";

        PoolLimit: Gauge, "nodepools_limit", ["nodepool", "resource_type"], "A pool's spec.limits";
        PoolUsage: Gauge, "nodepools_usage", ["nodepool", "resource_type"], "The capacity of a pool's nodes, present and coming";
        PoolReady: Gauge, "nodepools_ready", ["nodepool"], "1 if a pool is valid and its NodeClass is ready";
        AllowedDisruptions: Gauge, "nodepools_allowed_disruptions", ["nodepool", "reason"], "Nodes that a pool's budgets let go at once";
        BudgetsConsumed: Gauge, "nodepools_nodes_consuming_budgets", ["nodepool", "reason"], "Nodes that are leaving or not Ready";
        PoolCost: Gauge, "nodepools_cost_total", ["nodepool"], "The price per hour of a pool's nodes";
        CostErrors: Counter, "nodepools_cost_tracker_errors_total", ["nodepool"], "Nodes that registered without a known price";
        PoolDiscount: Gauge, "nodepools_savings_per_hour", ["nodepool"], "How much less a pool's nodes cost than on demand at the catalog's prices";
        RuledOut: Gauge, "launch_restraints", ["kind"], "Shortages, used-up quotas and stopped blueprints that rule offerings out now";

        PodStartup: Summary, "pods_startup_duration_seconds", [], "From a pod's creation until it ran";
        PodBound: SLOW, "pods_bound_duration_seconds", [], "From a pod's creation until it was bound";
        PodDecision: QUICK, "pods_scheduling_decision_duration_seconds", [], "From seeing an unschedulable pod until its first plan";
        PlannedPodBound: SLOW, "pods_provisioning_bound_duration_seconds", [], "From a pod's first place in a plan until it was bound";
        PlannedPodStartup: SLOW, "pods_provisioning_startup_duration_seconds", [], "From a pod's first place in a plan until it ran";
        Evictions: Counter, "pods_eviction_requests_total", ["code"], "Eviction requests";
        PodsDrained: Counter, "pods_drained_total", ["reason"], "Pods evicted or deleted by drains";
        PodsDisrupted: Counter, "pods_disruption_initiated_total", ["reason", "nodepool", "capacity_type", "consolidation_policy", "termination_mode"], "Pods on the claims that the controller deleted";

        SchedulingDuration: QUICK, "scheduler_scheduling_duration_seconds", ["controller"], "How long planning took";
        UnschedulablePods: Gauge, "scheduler_unschedulable_pods_count", ["controller"], "Pods that the last round could not place";
        QueueDepth: Gauge, "scheduler_queue_depth", ["controller"], "Pods that are being planned";
        UnfinishedWork: Gauge, "scheduler_unfinished_work_seconds", ["controller"], "How long the plan that is being made has taken";
        PendingByZone: Gauge, "scheduler_pending_pods_by_effective_zone_count", ["controller", "zone"], "Pending pods by the zone that they need, or flexible, or none";
        IgnoredPods: Gauge, "scheduler_ignored_pods_count", [], "Pending pods that no node would help";

        Decisions: Counter, "voluntary_disruption_decisions_total", ["decision", "reason", "consolidation_type"], "Moves begun";
        PoolDecisions: Counter, "voluntary_disruption_decisions_by_nodepool_total", ["nodepool", "decision", "reason", "consolidation_type"], "Moves begun, once for each pool that they touch";
        QueueFailures: Counter, "voluntary_disruption_queue_failures_total", ["decision", "reason", "consolidation_type"], "Moves that failed";
        Evaluation: QUICK, "voluntary_disruption_decision_evaluation_duration_seconds", ["reason", "consolidation_type"], "How long a look for moves took, by what it found";
        EligibleNodes: Gauge, "voluntary_disruption_eligible_nodes", ["reason"], "Nodes that qualify, before budgets and protections";
        ConsolidationTimeouts: Counter, "voluntary_disruption_consolidation_timeouts_total", ["consolidation_type"], "Stays 0, as a search is bounded by work and not by time";
        FailedValidations: Counter, "voluntary_disruption_failed_validations_total", ["consolidation_type"], "Nodes whose consolidation did not survive its second look";
        Savings: Counter, "voluntary_disruption_savings_per_hour_total", ["reason"], "The price per hour that moves have taken off";
        BalancedScore: SCORES, "consolidation_score", ["decision", "nodepool", "policy"], "The scores of moves under the policy Balanced";
        BalancedMoves: Counter, "consolidation_moves_total", ["decision", "nodepool", "policy"], "Moves weighed under the policy Balanced";

        ProviderDuration: QUICK, "cloudprovider_duration_seconds", ["controller", "method", "provider"], "How long calls to the management cluster took";
        ProviderErrors: Counter, "cloudprovider_errors_total", ["controller", "method", "provider", "error"], "Calls to the management cluster that failed, and launches that the cloud refused";

        DryRunNodes: Gauge, "dry_run_nodes", ["nodepool", "action"], "Nodes that a dry run would now launch or remove";
        DryRunPrice: Gauge, "dry_run_price_per_hour", ["nodepool", "action"], "Their price per hour";
    }
    Node {
        Allocatable: Gauge, "nodes_allocatable", ["resource_type"], "A node's allocatable";
        PodRequests: Gauge, "nodes_total_pod_requests", ["resource_type"], "What all its pods request";
        PodLimits: Gauge, "nodes_total_pod_limits", ["resource_type"], "The limits of all its pods";
        DaemonRequests: Gauge, "nodes_total_daemon_requests", ["resource_type"], "What its DaemonSet pods request";
        DaemonLimits: Gauge, "nodes_total_daemon_limits", ["resource_type"], "The limits of its DaemonSet pods";
        SystemOverhead: Gauge, "nodes_system_overhead", ["resource_type"], "Its capacity less its allocatable";
        NodeAge: Gauge, "nodes_current_lifetime_seconds", [], "Its age";
        NodePrice: Gauge, "nodes_price_per_hour", [], "Its price, if it is ours";
    }
    Pod {
        PodState: Gauge, "pods_state", ["owner", "node", "nodepool", "zone", "arch", "capacity_type", "instance_type", "phase", "scheduled", "ready", "managed"], "Always 1";
    }
    WaitingPod {
        Unstarted: Gauge, "pods_unstarted_time_seconds", [], "The age of a pod that does not run yet";
        Unbound: Gauge, "pods_unbound_time_seconds", [], "The age of a pod that is not bound yet";
        PlannedUnstarted: Gauge, "pods_provisioning_unstarted_time_seconds", [], "How long ago a pod that does not run yet got a place in a plan";
        PlannedUnbound: Gauge, "pods_provisioning_unbound_time_seconds", [], "How long ago a pod that is not bound yet got a place in a plan";
        Undecided: Gauge, "pods_provisioning_scheduling_undecided_time_seconds", [], "How long an unschedulable pod has waited for its first plan";
    }
}
