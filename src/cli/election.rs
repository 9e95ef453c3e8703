//! The flags that say how replicas choose a leader.

use clap::{ArgAction, Args};

use super::connection::given;
use crate::runtime::Election;

#[derive(Args)]
#[command(next_help_heading = "The controller's leader election")]
pub struct ElectionFlags {
    /// Elect no leader. Then no second replica may run.
    #[arg(long, env, value_name = "BOOL", default_value = "false", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    disable_leader_election: bool,
    /// The Lease's name.
    #[arg(long, env, value_name = "NAME", default_value = "karpenter-leader-election")]
    leader_election_name: String,
    /// The Lease's namespace [default: the ServiceAccount's, else the kubeconfig's].
    #[arg(long, env, value_name = "NAMESPACE")]
    leader_election_namespace: Option<String>,
}

impl ElectionFlags {
    pub fn election(&self) -> Option<Election> {
        let (name, namespace) =
            (self.leader_election_name.clone(), given(&self.leader_election_namespace));
        (!self.disable_leader_election).then_some(Election { name, namespace })
    }
}
