//! What CAPZ does with an AzureMachine over time. Both simulators follow it, and `tools/capz-rig`
//! shows the real controller doing the same.

use std::{collections::BTreeMap, time::Duration};

use karpenter_capi_core::capi::inventory::{items, text};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::{CloudSettings, Denial, Report, VmRequest, objects::name, shortfall::capz_error};

/// After a pass without an error, CAPZ ignores the object for this long.
const PAUSE: Duration = Duration::from_secs(10);
/// CAPZ polls an operation for this long before it reports that the operation is under way.
const POLL: Duration = Duration::from_secs(2);
const MAX_INTERFACE_CREATION: Duration = Duration::from_secs(4);
const VM_DELETION: Duration = Duration::from_secs(40);
const INTERFACE_DELETION: Duration = Duration::from_secs(10);
/// Azure may keep the network interface of a refused VM for this long.
const INTERFACE_RESERVATION: Duration = Duration::from_secs(180);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1000);
/// The times above hold with boots at least this long. With quicker boots they shrink in proportion.
const REAL_BOOT: Duration = Duration::from_mins(2);
const BOOTSTRAP_EXTENSION: &str = "CAPZ.Linux.Bootstrapping";

#[derive(Clone, Debug, PartialEq)]
enum Stage {
    Paused,
    CreatingInterface {
        is_slow: bool,
    },
    /// CAPZ tries again for ever, unless the refusal is final.
    Refused(Denial),
    /// Azure has accepted the VM, which the status does not show yet.
    Accepted,
    Creating,
    /// A poll has failed. CAPZ looks again only when the Machine changes from these annotations.
    Forgotten(Value),
    /// Azure has kept a VM that it could not allocate.
    Unallocated {
        has_extension: bool,
    },
    ExtensionFailed(String),
    Succeeded,
    DeletingVm,
    DeletingInterface,
    Deleted,
}

/// The life of one AzureMachine.
#[derive(Clone, Debug)]
pub struct Provisioning {
    pub request: VmRequest,
    stage: Stage,
    /// When the stage ends, if it ends by itself.
    pub next_at: Option<Duration>,
    pub refusals: u32,
    has_address: bool,
    /// What CAPZ's own steps before the VM have taken. This is part of the boot time.
    paused_for: Duration,
    /// When the VM's creation ends, if Azure has accepted it.
    created_at: Option<Duration>,
    /// The error with which that creation ends.
    allocation_error: Option<String>,
}

impl Provisioning {
    /// When the kubelet starts, if there is a VM that will run.
    pub fn boots_at(&self) -> Option<Duration> {
        self.created_at.filter(|_| self.allocation_error.is_none())
    }

    pub fn is_ready(&self) -> bool {
        matches!(
            self.stage,
            Stage::Succeeded | Stage::Forgotten(_) | Stage::Unallocated { has_extension: false }
        )
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.stage, Stage::Refused(_) | Stage::Unallocated { .. })
    }

    pub fn has_failed_bootstrap(&self) -> bool {
        matches!(&self.stage, Stage::ExtensionFailed(name) if name == BOOTSTRAP_EXTENSION)
    }

    fn is_deleted(&self) -> bool {
        self.stage == Stage::Deleted
    }

    /// The error that only an Event has.
    pub fn warning(&self) -> Option<&str> {
        self.allocation_error.as_deref().filter(|_| matches!(self.stage, Stage::Unallocated { .. }))
    }

    /// A merge patch for the AzureMachine's status, or `None` while there is nothing to report.
    pub fn status(&self) -> Option<Value> {
        let condition = |type_: &str, reason: &str, message: &str| {
            let since = crate::START.to_string();
            json!([{
                "type": type_, "status": "False", "reason": reason, "message": message,
                "lastTransitionTime": since,
            }])
        };
        let ready = |state: &str| json!({"ready": true, "vmState": state, "conditions": null});
        let failed_extension = |code: &str, message: &str| {
            let error = capz_error("vmextensions", code, message);
            json!({"vmState": "Failed", "conditions": condition("BootstrapSucceeded", "Failed", &error)})
        };
        let conditions = match &self.stage {
            Stage::Paused | Stage::CreatingInterface { is_slow: false } | Stage::Accepted => {
                return None;
            }
            Stage::CreatingInterface { is_slow: true } => {
                condition("NetworkInterfacesReady", "Creating", "")
            }
            Stage::Refused(Denial { report: Report::Condition(type_), error }) => {
                condition(type_, "Failed", error)
            }
            Stage::Refused(Denial { error, .. }) => {
                return Some(
                    json!({"failureReason": "InvalidConfiguration", "failureMessage": error}),
                );
            }
            Stage::Creating => condition("VMRunning", "Creating", ""),
            Stage::Forgotten(_) => return Some(ready("Creating")),
            Stage::Unallocated { has_extension: false } => return Some(ready("Failed")),
            Stage::Unallocated { has_extension: true } => {
                let message = "Cannot modify extensions in the VM when the VM is not running.";
                return Some(failed_extension("OperationNotAllowed", message));
            }
            Stage::ExtensionFailed(name) => {
                let message =
                    format!("VM has reported a failure when processing extension '{name}'.");
                return Some(failed_extension("VMExtensionProvisioningError", &message));
            }
            Stage::Succeeded => return Some(ready("Succeeded")),
            Stage::DeletingVm => condition("VMRunning", "Deleting", ""),
            Stage::DeletingInterface | Stage::Deleted => condition("VMRunning", "Deleted", ""),
        };
        Some(json!({"conditions": conditions}))
    }

    fn enter(&mut self, stage: Stage, next_at: Option<Duration>) {
        self.stage = stage;
        self.next_at = next_at;
    }
}

/// The names of the extensions that CAPZ installs on the VM.
fn extensions(azure_machine: &Value) -> Vec<&str> {
    let spec = &azure_machine["spec"];
    let mut names: Vec<_> =
        items(&spec["vmExtensions"]).iter().filter_map(|it| text(&it["name"])).collect();
    if spec["disableVMBootstrapExtension"] == false {
        names.push(BOOTSTRAP_EXTENSION);
    }
    names
}

pub struct Capz {
    machines: BTreeMap<String, Provisioning>,
    random: ChaCha8Rng,
}

fn paced(settings: &CloudSettings, real: Duration) -> Duration {
    real.mul_f64(settings.boot_time.start.min(REAL_BOOT).div_duration_f64(REAL_BOOT))
}

impl Capz {
    pub fn new(seed: u64) -> Self {
        Self { machines: BTreeMap::new(), random: ChaCha8Rng::seed_from_u64(seed) }
    }

    pub fn get(&self, name: &str) -> Option<&Provisioning> {
        self.machines.get(name)
    }

    /// Takes the steps that are due for an AzureMachine whose Machine has its bootstrap data.
    pub fn reconcile(
        &mut self,
        settings: &CloudSettings,
        now: Duration,
        machine: &Value,
        azure_machine: &Value,
    ) -> Provisioning {
        let name = name(azure_machine);
        let mut it = self.machines.remove(name).unwrap_or_else(|| Provisioning {
            request: VmRequest::of(machine, azure_machine),
            stage: Stage::Paused,
            next_at: Some(now + paced(settings, PAUSE)),
            refusals: 0,
            has_address: false,
            paused_for: Duration::ZERO,
            created_at: None,
            allocation_error: None,
        });
        let annotations = &machine["metadata"]["annotations"];
        if matches!(&it.stage, Stage::Forgotten(seen) if seen != annotations) {
            it.enter(Stage::Creating, it.created_at);
        }
        while it.next_at.is_some_and(|at| at <= now) {
            match it.stage {
                Stage::Paused | Stage::Refused(_) if !it.has_address => {
                    self.create_interface(settings, now, &mut it);
                }
                Stage::CreatingInterface { .. } | Stage::Refused(_) => {
                    let booting = self.machines.values().filter(|it| it.created_at > Some(now));
                    if booting.count() >= settings.concurrency {
                        break;
                    }
                    self.create_vm(settings, now, &mut it);
                }
                Stage::Accepted if settings.polls_fail => {
                    it.enter(Stage::Forgotten(annotations.clone()), None);
                }
                Stage::Accepted => it.enter(Stage::Creating, it.created_at),
                Stage::Creating => it.enter(outcome(settings, &it, azure_machine), None),
                _ => break,
            }
        }
        self.machines.insert(name.into(), it.clone());
        it
    }

    fn create_interface(&mut self, settings: &CloudSettings, now: Duration, it: &mut Provisioning) {
        let addresses = self.machines.values().filter(|other| other.has_address).count();
        let mut shortfalls = settings.shortfalls.iter();
        if let Some(denial) = shortfalls
            .find_map(|one| one.denies_interface(&it.request, addresses, &settings.region))
        {
            return refuse(settings, now, it, denial);
        }
        it.has_address = true;
        let takes = self.random.random_range(Duration::ZERO..MAX_INTERFACE_CREATION);
        // An interface that outlasts the poll is found at the next pass.
        let is_slow = takes > POLL;
        let wait = if is_slow { POLL + PAUSE } else { takes };
        it.paused_for = paced(settings, PAUSE + wait);
        it.enter(Stage::CreatingInterface { is_slow }, Some(now + paced(settings, wait)));
    }

    fn create_vm(&mut self, settings: &CloudSettings, now: Duration, it: &mut Provisioning) {
        let existing = self.machines.values().filter(|other| other.created_at.is_some());
        match settings.denial(&it.request, existing.map(|other| &other.request)) {
            Some(Denial { report: Report::Event, error }) => it.allocation_error = Some(error),
            Some(denial) => return refuse(settings, now, it, denial),
            None => {}
        }
        let boot_time = self.random.random_range(settings.boot_time.clone());
        it.created_at = Some(now + boot_time.saturating_sub(it.paused_for));
        it.enter(Stage::Accepted, Some(now + paced(settings, POLL)));
    }

    /// Deletes the VM, and then its interface. Returns `None` once there is nothing left to delete.
    pub fn delete(
        &mut self,
        settings: &CloudSettings,
        now: Duration,
        name: &str,
    ) -> Option<Provisioning> {
        let it = self.machines.get_mut(name)?;
        let is_due = it.next_at.is_some_and(|at| at <= now);
        let after = |real| Some(now + paced(settings, real));
        match it.stage {
            Stage::DeletingVm if is_due => {
                it.created_at = None;
                it.enter(Stage::DeletingInterface, after(INTERFACE_DELETION));
            }
            Stage::DeletingInterface if is_due => {
                it.has_address = false;
                it.enter(Stage::Deleted, None);
            }
            Stage::DeletingVm | Stage::DeletingInterface | Stage::Deleted => {}
            _ if it.created_at.is_some() => {
                let wait = self.random.random_range(Duration::ZERO..PAUSE);
                it.enter(Stage::DeletingVm, after(wait + VM_DELETION));
            }
            _ if it.has_address => {
                let is_reserved = it.refusals > 0 && self.random.random_bool(0.2);
                let takes = if is_reserved { INTERFACE_RESERVATION } else { INTERFACE_DELETION };
                it.enter(Stage::DeletingInterface, after(takes));
            }
            _ => it.enter(Stage::Deleted, None),
        }
        if it.is_deleted() {
            self.machines.remove(name);
        }
        self.machines.get(name).cloned()
    }
}

fn refuse(settings: &CloudSettings, now: Duration, it: &mut Provisioning, denial: Denial) {
    let delay = (paced(settings, PAUSE) * (1 << it.refusals.min(16))).min(MAX_RETRY_DELAY);
    let retry_at = (denial.report != Report::Final).then_some(now + delay.max(POLL));
    it.refusals += 1;
    it.enter(Stage::Refused(denial), retry_at);
}

/// The stage that follows the end of the VM's creation.
fn outcome(settings: &CloudSettings, it: &Provisioning, azure_machine: &Value) -> Stage {
    let extensions = extensions(azure_machine);
    if it.allocation_error.is_some() {
        return Stage::Unallocated { has_extension: !extensions.is_empty() };
    }
    let fails = |name: &&str| {
        if *name == BOOTSTRAP_EXTENSION { !settings.nodes_join } else { settings.extensions_fail }
    };
    match extensions.into_iter().find(fails) {
        Some(name) => Stage::ExtensionFailed(name.into()),
        None => Stage::Succeeded,
    }
}
