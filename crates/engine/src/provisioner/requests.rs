//! ProvisioningRequests: reporting whether their room is there, and ending their bookings.
//!
//! A request's status is its only state. Each plan shows anew where its pods would go.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        condition::{ConditionStatus, ConditionUpdate},
        gangs::{
            ACCEPTED, BOOKING_EXPIRED, FAILED, INSTANCE_TYPE_DETAIL, MAX_DETAIL_LENGTH,
            NODES_DETAIL, PROVISIONED, RequestStatus, ZONE_DETAIL,
        },
        kind::Kind,
    },
    model::{
        Text, counted,
        duration::after,
        keys,
        names::{NamespacedName, Uid},
    },
    state::{
        fact::Request,
        snapshot::{GangId, Snapshot},
    },
};
use karpenter_capi_planner::plan::{PlacedOn, Plan};

use crate::{
    flow::{Flow, request_if},
    nodeclaim::launcher::Launcher,
    outbox::Outbox,
    protocol::{Call, ReconcileKey},
    view::View,
};

/// These two are cluster-autoscaler's.
const BOOKING_TIME: Duration = Duration::from_mins(10);
const MAX_WAIT: Duration = Duration::from_hours(7 * 24);
/// A request and its PodTemplates may be created, or be seen, in either order.
const TEMPLATE_GRACE: Duration = Duration::from_mins(1);
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);

const NODES_STARTING: &str = "NodesStarting";
const NOT_FOUND: &str = "CapacityIsNotFound";

/// What the latest plan has for a request.
#[derive(Clone, PartialEq)]
enum Room {
    /// It is there. These details name its nodes, and what they agree on.
    Ready(BTreeMap<Text, Text>),
    Starting(String),
    Lacking(String),
}

#[derive(Default)]
pub struct Requests {
    rooms: BTreeMap<Uid, Room>,
}

impl Requests {
    pub(super) fn on_plan(
        &mut self,
        view: &View,
        out: &mut Outbox,
        launcher: &Launcher,
        snapshot: &Snapshot,
        plan: &Plan,
    ) {
        let earlier = std::mem::take(&mut self.rooms);
        for (id, gang) in (0..).map(GangId).zip(&snapshot.gangs) {
            let key = &gang.name.key;
            if gang.name.kind == Kind::ProvisioningRequest
                && let Some(request) = view.index.gangs.requests.get(key)
            {
                let room = room_of(id, launcher, snapshot, plan);
                if earlier.get(&request.metadata.uid) != Some(&room) {
                    out.queue.enqueue(ReconcileKey::Request(key.clone()));
                }
                self.rooms.insert(request.metadata.uid.clone(), room);
            }
        }
    }

    pub fn reconcile(&self, view: &View, out: &mut Outbox, key: &NamespacedName) -> Flow {
        let Some(request) = view.index.gangs.requests.get(key) else { return Ok(()) };
        if !request.spec.is_ours() || request.status.has_ended() {
            return Ok(());
        }
        out.queue
            .requeue_at(&ReconcileKey::Request(key.clone()), view.now.uptime + RECHECK_INTERVAL);
        let now = view.now.wall;
        let mut status = request.status.clone();
        let mut set =
            |type_, update| status.conditions.set(type_, update, request.metadata.generation, now);
        set(ACCEPTED, ConditionUpdate::holds(ACCEPTED));
        let mut details = None;
        if request.status.conditions.is_true(PROVISIONED) {
            if let Some(update) = end_of_booking(view, request) {
                set(BOOKING_EXPIRED, update);
            }
        } else {
            let room = self.room(view, request);
            let is_ready = matches!(room, Some(Room::Ready(_)));
            if let Some(update) = failure(view, request, room.as_ref()).filter(|_| !is_ready) {
                set(FAILED, update);
            }
            match room {
                Some(Room::Ready(shared)) => {
                    let has_launched =
                        request.status.conditions.has_reason(PROVISIONED, NODES_STARTING);
                    let reason =
                        if has_launched { "CapacityIsProvisioned" } else { "CapacityIsFound" };
                    set(PROVISIONED, holds(reason, "every pod has room on an initialized node"));
                    details = Some(shared);
                }
                Some(Room::Starting(why)) => {
                    set(PROVISIONED, ConditionUpdate::fails(NODES_STARTING, why));
                }
                Some(Room::Lacking(why)) => {
                    set(PROVISIONED, ConditionUpdate::fails(NOT_FOUND, why));
                }
                None => {}
            }
        }
        let status = RequestStatus {
            provisioning_class_details: details.unwrap_or(status.provisioning_class_details),
            ..status
        };
        request_if(Call::status(
            Kind::ProvisioningRequest,
            &request.metadata,
            &request.status,
            &status,
        ))
    }

    fn room(&self, view: &View, request: &Request) -> Option<Room> {
        if view.awaits_watch_on_demand() {
            return None;
        }
        let problem = view.sees(Kind::PodTemplate).err().map(|it| it.message);
        let problem = problem.or_else(|| view.index.missing_pods(request).err());
        problem.map(Room::Lacking).or_else(|| self.rooms.get(&request.metadata.uid).cloned())
    }
}

fn holds(reason: &str, message: impl ToString) -> ConditionUpdate {
    ConditionUpdate::new(ConditionStatus::True, reason, message)
}

fn end_of_booking(view: &View, request: &Request) -> Option<ConditionUpdate> {
    let started = view.index.started_consumers(&request.metadata.namespaced_name());
    if started >= request.spec.pod_count() {
        return Some(holds("CapacityBookingConsumed", "all of its pods are bound"));
    }
    let since = request.status.conditions.true_since(PROVISIONED).unwrap_or(Timestamp::UNIX_EPOCH);
    (after(since, BOOKING_TIME) <= view.now.wall)
        .then(|| holds("CapacityReservationTimeExpired", "its room is no longer held"))
}

/// Why a request that does not have its room is given up, if it is.
fn failure(view: &View, request: &Request, room: Option<&Room>) -> Option<ConditionUpdate> {
    let Request { metadata, spec, .. } = request;
    let has_passed = |span| after(metadata.created(), span) <= view.now.wall;
    let (Room::Lacking(why) | Room::Starting(why)) = room? else { return None };
    if view.sees(Kind::PodTemplate).is_ok() && view.index.missing_pods(request).is_err() {
        return has_passed(TEMPLATE_GRACE).then(|| holds("FailedToCreatePods", why));
    }
    if !spec.may_launch() && spec.parameters.value("noRetry") == Some("true") {
        return Some(holds(NOT_FOUND, why));
    }
    let valid_for = match spec.parameters.value("ValidUntilSeconds") {
        None => MAX_WAIT,
        Some(text) => match text.trim().parse() {
            Ok(seconds) => Duration::from_secs(seconds).min(MAX_WAIT),
            Err(_) => {
                let message =
                    format!("spec.parameters.ValidUntilSeconds is {text:?}; write a whole number");
                return Some(holds("InvalidParameter", message));
            }
        },
    };
    has_passed(valid_for)
        .then(|| holds("Expired", format!("it has waited {}s: {why}", valid_for.as_secs())))
}

fn room_of(gang: GangId, launcher: &Launcher, snapshot: &Snapshot, plan: &Plan) -> Room {
    let is_member = |pod: usize| snapshot.pods[pod].gang == Some(gang);
    if let Some((_, why)) = plan.held_gangs.iter().find(|(held, _)| *held == gang) {
        let is_probing = plan.guesses.iter().any(|pod| is_member(*pod));
        return if is_probing { Room::Starting(why.clone()) } else { Room::Lacking(why.clone()) };
    }
    let places: Vec<_> = plan.placements.iter().filter(|(pod, _)| is_member(*pod)).collect();
    let nodes = places.iter().filter_map(|(_, place)| match place {
        PlacedOn::Existing(at) => Some(&snapshot.nodes[*at]),
        PlacedOn::New(_) => None,
    });
    let (ready, starting): (Vec<_>, Vec<_>) =
        nodes.partition(|it| it.is_initialized && it.is_ready);
    if ready.len() < places.len() {
        let mut message = format!(
            "{} of {} have room on initialized nodes",
            ready.len(),
            counted(places.len(), "pod")
        );
        let mut claims = starting.iter().filter_map(|node| node.claim.as_ref());
        if let Some((claim, problem)) = claims.find_map(|it| Some((it, launcher.problem(it)?))) {
            message += &format!("; NodeClaim {claim}: {problem}");
        }
        return Room::Starting(message);
    }
    let mut details = BTreeMap::new();
    for (detail, key) in [(ZONE_DETAIL, keys::ZONE), (INSTANCE_TYPE_DETAIL, keys::INSTANCE_TYPE)] {
        if let Some(value) = ready.first().and_then(|node| node.labels.get(key))
            && ready.iter().all(|node| node.labels.get(key) == Some(value))
        {
            details.insert(detail.into(), value.clone());
        }
    }
    let names: BTreeSet<_> = ready.iter().filter_map(|node| node.node.as_deref()).collect();
    let names = Vec::from_iter(names).join(",");
    if names.len() <= MAX_DETAIL_LENGTH {
        details.insert(NODES_DETAIL.into(), names.into());
    }
    Room::Ready(details)
}
