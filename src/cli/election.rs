//! The flags that say how replicas choose a leader.

use clap::{ArgAction, Args};

use super::connection::non_empty;
use crate::runtime::Election;

#[derive(Args)]
#[command(next_help_heading = "The controller's leader election")]
pub struct ElectionFlags {
    /// Turn leader election off. You must then run only one replica.
    #[arg(
        long,
        env,
        value_name = "BOOL",
        default_value = "false",
        action = ArgAction::Set,
        num_args = 0..=1,
        default_missing_value = "true"
    )]
    disable_leader_election: bool,
    /// The name of the Lease that is used for leader election.
    #[arg(long, env, value_name = "NAME", default_value = "karpenter-leader-election")]
    leader_election_name: String,
    /// The namespace of the leader election Lease [default: the ServiceAccount's namespace, or else
    /// the kubeconfig's].
    #[arg(long, env, value_name = "NAMESPACE")]
    leader_election_namespace: Option<String>,
}

impl ElectionFlags {
    pub fn election(&self) -> Option<Election> {
        if self.disable_leader_election {
            return None;
        }
        Some(Election {
            name: self.leader_election_name.clone(),
            namespace: non_empty(&self.leader_election_namespace),
        })
    }
}
