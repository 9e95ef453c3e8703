//! The engine calls its components in a fixed order, and delivers their messages to each other.

use std::time::Duration;

use karpenter_capi_core::{
    api::{
        kind::{Kind, Source},
        learned::{Learned, MissKind},
    },
    capi::{NotReady, failure::LaunchError},
    model::{
        keys,
        names::{ClaimName, ClassName, NamespacedName, PoolName},
    },
    state::{
        fact::{Claim, Row},
        index::Index,
        stuck_pods::{MAX_MISSES, Miss},
    },
};
use karpenter_capi_planner::disrupt::blocker::Blocker;

use crate::{
    disruption::{Disruption, DisruptionContext},
    dry_run::DryRun,
    events::{EventReason, warning},
    flow::{Flow, Yield},
    metrics::{ClaimCauses, Readings},
    nodeclaim::{self, launcher::Launcher},
    nodeclass::{self, NodeClasses, history, learning, observer::Observer},
    nodepool::{NodePools, statics, status::StartOutcome},
    outbox::{Message, Outbox},
    protocol::{Effect, Input, Now, Outcome, ReconcileKey, Reply, WatchEvent},
    provisioner::{Provisioner, misses, steering::Steering},
    recovery::{self, orphans::Orphans},
    related::{enqueue_all, enqueue_related},
    settings::Settings,
    status::{EngineStatus, Survey},
    task::PlannerResult,
    termination::Termination,
    view::{
        Change, View,
        clock::{Clock, Reading},
        resolve::Wanted,
    },
};

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(30);

pub struct Engine {
    view: View,
    out: Outbox,
    clock: Clock,
    next_housekeeping: Duration,

    node_classes: NodeClasses,
    observer: Observer,
    node_pools: NodePools,
    provisioner: Provisioner,
    steering: Steering,
    launcher: Launcher,
    disruption: Disruption,
    termination: Termination,
    orphans: Orphans,
    dry_run: DryRun,
}

impl Engine {
    /// The names of new claims are drawn from `seed`.
    pub fn new(settings: Settings, seed: u64) -> Self {
        let mut view = View::new(settings);
        let mut out = Outbox::new(seed);
        out.add_effects(view.start_watches());
        Self {
            view,
            out,
            clock: Clock::default(),
            next_housekeeping: Duration::ZERO,
            node_classes: NodeClasses::default(),
            observer: Observer::default(),
            node_pools: NodePools::default(),
            provisioner: Provisioner::default(),
            steering: Steering::default(),
            launcher: Launcher::default(),
            disruption: Disruption::default(),
            termination: Termination::default(),
            orphans: Orphans::default(),
            dry_run: DryRun::default(),
        }
    }

    /// Makes one pass. Call it with no inputs when the time from [`Self::next_alarm`] has come.
    pub fn handle(&mut self, inputs: impl IntoIterator<Item = Input>, now: Now) -> Vec<Effect> {
        self.read_clock(now);
        for input in inputs {
            self.take_input(input);
            self.deliver_messages();
        }
        self.keep_house();
        self.view.check_identity();
        self.resolve_classes();
        if self.view.is_acting() {
            self.act();
        } else if !self.view.is_leading() {
            self.observe();
        }
        self.deliver_messages();
        self.out.take_effects()
    }

    /// The leader's part of a pass.
    fn act(&mut self) {
        self.update_activity();
        self.update_forecast();
        self.disrupt();
        let boot_time = self.provisioner.forecast.boot_time();
        self.steering.run(&self.view, &mut self.out, &self.launcher, boot_time);
        self.deliver_messages();

        self.termination.begin_pass();
        self.node_pools.begin_pass();
        // Objects are reconciled in the order of `ReconcileKey`'s variants.
        for key in self.out.queue.take_due(self.view.now.uptime) {
            self.reconcile(&key);
        }
        self.close_batch();
    }

    /// The part of a pass for a standby replica, a dry run, or a command that only looks.
    fn observe(&mut self) {
        self.provisioner.buffers.read_new(&self.view, &mut self.out);
        if !self.view.is_deciding() {
            return;
        }
        for key in self.out.queue.take_due(self.view.now.uptime) {
            if let ReconcileKey::Secret(_) = key {
                self.reconcile(&key);
            }
        }
        self.close_batch();
        self.dry_run.run(&self.view, &mut self.out);
    }

    fn read_clock(&mut self, now: Now) {
        self.view.now.uptime = now.uptime;
        self.view.now.wall = match self.clock.read(now) {
            Reading::Steady(wall) => wall,
            Reading::Jumped(wall) => {
                self.termination.pause_grace_periods(&self.view);
                self.view.activity.note_clock_jump();
                wall
            }
        };
    }

    fn keep_house(&mut self) {
        let uptime = self.view.now.uptime;
        if uptime < self.next_housekeeping {
            return;
        }
        self.next_housekeeping = uptime + HOUSEKEEPING_INTERVAL;
        self.view.watches.prune(uptime);
        self.out.prune(&self.view);
        self.disruption.backoff.prune(uptime);
        self.termination.deletions.review(&self.view, &mut self.out, &self.launcher);
        self.observe_nodes();
    }

    fn observe_nodes(&mut self) {
        if self.view.is_deciding() {
            for (class, learned) in self.observer.look(&self.view) {
                self.learn(&class, Some(learned));
            }
        }
    }

    fn resolve_classes(&mut self) {
        if self.view.is_resolving() {
            let Wanted { watch_changes, new_secrets } = self.view.update_wanted();
            self.out.add_effects(watch_changes);
            for name in new_secrets {
                let call = nodeclass::read_secret(&name);
                self.out.send(&self.view, &ReconcileKey::Secret(name), call);
            }
            if self.view.try_to_resolve() {
                self.node_classes.forget_deleted(&self.view);
            }
        }
        if self.view.apply_pool_changes() {
            for name in self.view.index.overlays.keys() {
                self.out.queue.enqueue(ReconcileKey::Overlay(name.clone()));
            }
            for name in self.view.index.catalogs.keys() {
                self.out.queue.enqueue(ReconcileKey::Catalog(name.clone()));
            }
            self.reconsider_everything();
        }
    }

    fn update_activity(&mut self) {
        if let Ok(uid) = self.view.cluster().map(|it| it.document.metadata.uid.clone()) {
            self.view.activity.note_cluster(&uid);
        }
        let cluster = self.view.active_cluster().ok().map(|it| it.document.metadata.uid.clone());
        let change = self.view.activity.update(cluster, self.view.now);
        if change.is_newly_interrupted {
            self.termination.pause_grace_periods(&self.view);
        }
        if change.has_changed {
            self.view.live_reads.forget_all();
            self.reconsider_everything();
        }
    }

    fn reconsider_everything(&mut self) {
        enqueue_all(&self.view.index, &mut self.out.queue);
        self.provisioner.batch.trigger(self.view.now.uptime);
        self.disruption.invalidate_candidates(&self.view, &mut self.out);
        self.deliver_messages();
    }

    fn update_forecast(&mut self) {
        if self.provisioner.forecast.update(&self.view, &mut self.out) {
            self.provisioner.batch.trigger(self.view.now.uptime);
            self.disruption.invalidate_candidates(&self.view, &mut self.out);
        }
        let leaving = self.provisioner.forecast.leaving();
        self.disruption.scale_down.run(&self.view, &mut self.out, leaving);
    }

    fn disrupt(&mut self) {
        let retiring = self.node_pools.retiring(&self.view);
        self.with_disruption(|disruption, cx| disruption.review_evicted_pods(cx, &retiring));
        self.with_disruption(Disruption::resume_once);
        self.with_disruption(Disruption::cancel_moves_without_successors);
        if self.view.sees_all_protections().is_err() || self.view.is_resolving() {
            self.disruption.postpone_search(&self.view);
            return;
        }
        self.with_disruption(Disruption::advance_moves);
        self.with_disruption(Disruption::check_before_drain);
        self.with_disruption(Disruption::search_for_moves);
    }

    fn with_disruption(&mut self, step: impl FnOnce(&mut Disruption, &mut DisruptionContext)) {
        let mut cx = DisruptionContext {
            view: &self.view,
            out: &mut self.out,
            provisioner: &self.provisioner,
            departures: self.termination.departures(),
        };
        step(&mut self.disruption, &mut cx);
        self.deliver_messages();
    }

    fn close_batch(&mut self) {
        if !self.provisioner.is_batch_due(&self.view) {
            return;
        }
        // A plan must not repeat a mistake that the newest nodes have just shown.
        self.observe_nodes();
        let awaits_evicted_pods = self.disruption.evicted_pods.are_awaited();
        self.provisioner.close_batch(&self.view, &mut self.out, awaits_evicted_pods);
    }

    fn reconcile(&mut self, key: &ReconcileKey) {
        let flow = self.run_reconciler(key);
        self.deliver_messages();
        match flow {
            Err(Yield::Request(call)) => {
                self.out.send(&self.view, key, *call);
            }
            Err(Yield::Wait) => {}
            Err(Yield::Again) => self.reconcile(key),
            Ok(()) => {
                self.out.queue.forget(key);
                self.view.live_reads.forget(key);
            }
        }
    }

    fn run_reconciler(&mut self, key: &ReconcileKey) -> Flow {
        let Self { view, out, termination, .. } = self;
        match key {
            ReconcileKey::Claim(name) => self.reconcile_claim(name),
            ReconcileKey::Eviction(pod) => {
                termination.reconcile_eviction(view, out, &self.disruption, pod)
            }
            ReconcileKey::Handover(pod) => termination.reconcile_handover(view, out, pod),
            ReconcileKey::Nomination(pod) => self.steering.reconcile_nomination(view, pod),
            ReconcileKey::DeletionCost(pod) => self.disruption.scale_down.reconcile(view, pod),
            ReconcileKey::Buffer(name) => self.provisioner.buffers.reconcile(view, out, name),
            ReconcileKey::Request(name) => self.provisioner.requests.reconcile(view, out, name),
            ReconcileKey::Pool(name) => self.reconcile_pool(name),
            ReconcileKey::Class(name) => self.reconcile_class(name),
            ReconcileKey::Catalog(name) => nodeclass::catalogs::reconcile_catalog(view, out, name),
            ReconcileKey::Overlay(name) => nodeclass::catalogs::reconcile_overlay(view, name),
            ReconcileKey::Secret(name) => nodeclass::reconcile_secret(view, out, name),
            ReconcileKey::Machine(name) => self.orphans.reconcile_machine(view, out, name),
            ReconcileKey::Node(name) => recovery::orphans::reconcile_node(view, name),
        }
    }

    fn reconcile_claim(&mut self, name: &ClaimName) -> Flow {
        let claim = self.view.index.claims.get(name);
        let Some(claim) = claim.filter(|claim| claim.spec.node_class_ref.is_ours()) else {
            self.forget_claim(name);
            return Ok(());
        };
        let mut reconciler = nodeclaim::ClaimReconciler {
            launcher: &mut self.launcher,
            disruption: &mut self.disruption,
            termination: &mut self.termination,
            provisioner: &self.provisioner,
            steering: &self.steering,
            node_pools: &self.node_pools,
        };
        reconciler.reconcile(&self.view, &mut self.out, claim)
    }

    fn forget_claim(&mut self, name: &ClaimName) {
        if self.out.last_events.remove(name).is_some() {
            tracing::info!(nodeclaim = %name, "the claim is gone");
        }
        self.provisioner.forget_claim(name);
        self.steering.forget_claim(name);
        self.launcher.forget_claim(name);
        self.disruption.forget_claim(name);
        self.termination.forget_claim(name);
    }

    fn reconcile_pool(&mut self, name: &PoolName) -> Flow {
        let pool = self.view.index.pools.get(name);
        let Some(pool) = pool.filter(|it| it.spec.template.spec.node_class_ref.is_ours()).cloned()
        else {
            self.node_pools.forget(name);
            return Ok(());
        };
        let Self { view, out, disruption, .. } = self;
        let work = self.node_pools.reconcile_metadata(view, out, disruption, &pool);
        out.send_before_status(view, &ReconcileKey::Pool(name.clone()), &work)?;
        if view.is_resolving() {
            return Err(Yield::Wait);
        }
        statics::scale(view, out, disruption, self.termination.departures(), &pool);
        // The status counts the claims that were just drafted.
        self.deliver_messages();
        let Self { view, out, disruption, provisioner, .. } = self;
        self.node_pools.write_status(view, out, disruption, &provisioner.forecast, &pool)?;
        work.map_err(|_| Yield::Wait)
    }

    fn reconcile_class(&mut self, name: &ClassName) -> Flow {
        let pruned = learning::pruned(&self.view, &mut self.out, name);
        self.learn(name, pruned);
        self.node_classes.reconcile(&self.view, &mut self.out, name)
    }

    fn take_input(&mut self, input: Input) {
        match input {
            Input::Leading => self.view.set_leading(),
            Input::Lease(lease) => self.view.set_lease(lease),
            Input::Cluster(found) => self.view.set_cluster(found),
            Input::Watch(source, event) => self.take_watch_event(&source, event),
            Input::Reply(key, outcome) => self.take_reply(&key, outcome),
            Input::PlannerResult(result) => self.take_planner_result(*result),
        }
    }

    fn take_watch_event(&mut self, source: &Source, event: WatchEvent) {
        let Some(watch) = self.view.watches.get_mut(source) else { return };
        let update = watch.on_event(source, event, self.view.now.uptime);
        if update.has_health_changed {
            self.view.resolve_again();
        }
        for (key, row) in update.changes {
            self.apply_change(source, key, row);
        }
    }

    /// Tells every component of a change, and then makes it in the index. `None` removes the object.
    fn apply_change(&mut self, source: &Source, key: NamespacedName, row: Option<Row>) {
        let row = row.filter(|row| self.view.may_be_ours(row));
        if let Some(Row::Malformed(metadata, error)) = &row {
            let name = key.name();
            let message = format!(
                "{source} {name} cannot be read, and is ignored until it is corrected: {error}"
            );
            match source {
                Source::Workload(kind) if self.view.is_leading() => {
                    self.out.emit(
                        &self.view,
                        warning(EventReason::Unreadable, message).on(*kind, metadata),
                    );
                }
                _ => tracing::warn!("{message}"),
            }
            return;
        }
        let change = Change { source, key: &key, new: row.as_ref() };
        self.count_change(change);
        self.record_in_history(change);
        self.view.note_change(change);
        self.out.add_effects(self.view.watch_on_demand(change));
        let Self { view, out, .. } = self;
        if let Some(claim) = change.new_claim()
            && out.last_events.observe(claim).is_some()
        {
            // The claim has been created again under its name, as by a restore.
            let name = ClaimName::from(key.name());
            self.steering.forget_claim(&name);
            view.live_reads.forget(&ReconcileKey::Claim(name));
        }
        self.observer.on_change(change);
        self.termination.on_change(out, change);
        self.launcher.on_change(view, change);
        self.provisioner.on_change(view, self.termination.departures(), change);
        self.steering.on_change(view, change);
        self.disruption.on_change(view, out, change);

        enqueue_related(view, &mut out.queue, source, &key);
        match row {
            Some(row) => view.index.put(key.clone(), row),
            None => view.index.remove(source, &key),
        }
        enqueue_related(view, &mut out.queue, source, &key);
    }

    fn record_in_history(&mut self, change: Change) {
        let Some(claim) = change.new_claim().filter(|_| self.view.is_acting()) else { return };
        let name = change.key.name();
        let causes = history::Causes {
            launch: self.disruption.launch_cause(name),
            deletion: self.termination.departures().cause(name),
        };
        let waiting = self.provisioner.waiting_for(name);
        if let Some(entry) = history::entry_for(&self.view, claim, causes, waiting) {
            let class = &claim.spec.node_class_ref.name;
            self.node_classes.record(&self.view, &mut self.out, class, entry);
        }
    }

    fn count_change(&mut self, change: Change) {
        if !self.view.is_deciding() {
            return;
        }
        let name = change.key.name();
        let causes = || ClaimCauses {
            launch: self.disruption.launch_cause(name),
            deletion: self.termination.departures().cause(name),
            error_code: self.launcher.error_code(name),
        };
        self.out.metrics.count_change(&self.view, change, causes);
    }

    fn take_reply(&mut self, key: &ReconcileKey, outcome: Outcome) {
        let uptime = self.view.now.uptime;
        let Some((call, took)) = self.out.queue.finish(key, outcome.is_ok(), uptime) else {
            return;
        };
        if let Some(wait) = outcome.as_ref().err().and_then(|error| error.retry_after) {
            self.out.queue.hold_back(key, uptime + wait);
        }
        self.out.metrics.count_call(key, &call, &outcome, took);
        match &outcome {
            Ok(_) => tracing::debug!("did {call}"),
            Err(error) if call.is_routine(error) => {
                tracing::debug!("cannot {call}: {}", error.message);
            }
            Err(error) => tracing::warn!("cannot {call}: {}", error.message),
        }
        let Self { view, out, .. } = self;
        let is_foreign =
            matches!(&outcome, Ok(Reply::Object(fact)) if !view.may_be_ours(&fact.row));
        view.live_reads.on_reply(key, &call, &outcome, is_foreign, uptime.saturating_sub(took));
        match key {
            ReconcileKey::Claim(name) => {
                if let Some(claim) = view.index.claims.get(name) {
                    self.launcher.on_reply(view, claim, &call, &outcome);
                    self.termination.on_claim_reply(view, claim, &call, &outcome);
                    self.disruption.on_claim_reply(view, claim, &call, &outcome);
                }
            }
            ReconcileKey::Eviction(pod) => {
                self.termination.on_eviction_reply(view, out, pod, &outcome);
            }
            ReconcileKey::Nomination(pod) => self.steering.on_nomination_reply(pod, &outcome),
            ReconcileKey::DeletionCost(pod) => self.disruption.scale_down.on_reply(pod, &outcome),
            ReconcileKey::Secret(name) => view.on_secret_reply(name, &outcome),
            ReconcileKey::Buffer(name) => {
                if view.on_buffer_reply(name, &call, &outcome) {
                    self.disruption.invalidate_candidates(view, out);
                }
            }
            ReconcileKey::Handover(_)
            | ReconcileKey::Request(_)
            | ReconcileKey::Pool(_)
            | ReconcileKey::Class(_)
            | ReconcileKey::Catalog(_)
            | ReconcileKey::Overlay(_)
            | ReconcileKey::Machine(_)
            | ReconcileKey::Node(_) => {}
        }
        // The reply to a write enters the index at once, without waiting for the watch.
        if !is_foreign && let Ok(Reply::Object(fact)) = outcome {
            self.take_watch_event(&call.source, WatchEvent::Changed(fact));
        }
    }

    fn take_planner_result(&mut self, result: PlannerResult) {
        let Self { view, out, .. } = self;
        out.metrics.count_finished(view, &result);
        match result {
            PlannerResult::Provision(_, plan) if view.settings.is_dry_run => {
                self.provisioner.batch.finish(plan.unplaced.len());
                self.dry_run.on_plan(&plan);
            }
            PlannerResult::FindMoves(_, result) if view.settings.is_dry_run => {
                self.dry_run.on_moves(&result.moves, view.index.currency());
            }
            PlannerResult::Provision(snapshot, plan) => {
                let misses = self.provisioner.find_misses(view, &snapshot, &plan);
                self.record_misses(&misses);
                let Self { view, out, launcher, .. } = self;
                self.provisioner.on_plan(view, out, launcher, &snapshot, &plan);
            }
            PlannerResult::Steer(snapshot, plan) => self.steering.on_plan(view, &snapshot, &plan),
            PlannerResult::SteerAlone(snapshot, opening) => {
                self.steering.on_opening(view, &snapshot, &opening);
            }
            PlannerResult::FindMoves(simulation, result) => {
                self.with_disruption(|it, cx| it.on_moves_found(cx, &simulation, result));
            }
            PlannerResult::Validate(simulation, outcome) => {
                self.with_disruption(|it, cx| it.on_validated(cx, &simulation, outcome));
            }
            PlannerResult::CheckBeforeDrain(simulation, outcomes) => {
                self.with_disruption(|it, cx| {
                    it.on_checked_before_drain(cx, &simulation, outcomes);
                });
            }
        }
    }

    fn deliver_messages(&mut self) {
        while let Some(message) = self.out.next_message() {
            self.deliver(message);
        }
    }

    fn deliver(&mut self, message: Message) {
        let Self { view, out, .. } = self;
        let uptime = view.now.uptime;
        match message {
            Message::ClaimDrafted(claim) => {
                let key = NamespacedName::new("", &claim.metadata.name);
                self.apply_change(&Kind::NodeClaim.into(), key, Some(Row::Claim(claim)));
            }
            Message::DraftDropped(name) => {
                self.apply_change(&Kind::NodeClaim.into(), NamespacedName::new("", &name), None);
            }
            Message::LaunchedForPods { pool, price } => {
                self.disruption.backoff.on_launch_for_pods(&pool, price, uptime);
            }
            Message::PlanWanted => self.provisioner.batch.trigger(uptime),
            Message::RoomsPlanned => self.disruption.on_rooms_planned(view, out),
            Message::NodeHeld { claim, since } => self.steering.hold(claim, since),
            Message::NodeOpened(claim) => self.steering.forget_claim(&claim),
            Message::NodesOpening => self.provisioner.batch.await_scheduler(uptime),
            Message::NodeJoined(claim, node) => {
                if let Some(measured) = learning::measure(view, &claim, &node) {
                    if measured.is_smaller_than_expected {
                        self.provisioner.batch.discard_plan();
                    }
                    self.learn(&claim.spec.node_class_ref.name, Some(measured.learned));
                }
            }
            Message::NodeRegistered(claim) => {
                self.node_pools.on_start(view, &claim, StartOutcome::Registered);
            }
            Message::NodeInitialized { claim, is_drifted } => {
                self.on_node_initialized(&claim, is_drifted);
            }
            Message::StartTimedOut { claim, why } => {
                let learned = learning::after_timeout(view, &claim, &why);
                let misses = misses::of_timed_out_node(&view.index, &claim, &why);
                self.node_pools.on_start(view, &claim, StartOutcome::TimedOut(why));
                self.learn(&claim.spec.node_class_ref.name, learned);
                self.record_misses(&misses);
            }
            Message::TemplatesFailed { claim, why } => {
                let learned = learning::after_failed_start(view, &claim, &why);
                self.learn(&claim.spec.node_class_ref.name, learned);
            }
            Message::LaunchRefused { claim, error, why } => {
                if let Some(error) = error {
                    self.on_launch_error(&claim, &error);
                }
                self.provisioner.on_launch_refused(&self.view, &mut self.out, &claim, &why);
            }
            Message::DeletionDecided { claim, cause, why } => {
                self.disruption.on_deletion_decided(&claim, cause, &why);
                if let Some(claim) = view.index.claims.get(&claim).cloned() {
                    let learned = learning::after_deletion(view, &claim, cause);
                    self.learn(&claim.spec.node_class_ref.name, learned);
                }
            }
            Message::Retiring(claim, retirement) => {
                self.disruption.cancel_move_of(view, out, &claim, &Blocker::Retiring(retirement));
            }
            Message::PodEvicted => self.disruption.note_pods_in_transit(uptime),
            Message::SuccessorPlaced => self.provisioner.rooms.on_successor_placed(),
            Message::PoolDeletionConfirmed => self.disruption.evicted_pods.review_if_awaited(),
            Message::LiveReadsOutdated(key) => view.live_reads.forget(&key),
            Message::BufferGone(key) => view.forget_buffer(&key),
        }
    }

    fn on_node_initialized(&mut self, claim: &Claim, is_drifted: bool) {
        let class = &claim.spec.node_class_ref.name;
        // Pods may be waiting for a blueprint that this node has just shown to work.
        if self.view.index.stopped_blueprints(class).next().is_some() {
            self.provisioner.batch.trigger(self.view.now.uptime);
        }
        self.learn(class, learning::after_good_start(&self.view, claim));
        if !is_drifted && let Some(pool) = claim.metadata.labels.value(keys::NODE_POOL) {
            self.disruption.backoff.resume_rollout(pool);
        }
    }

    fn on_launch_error(&mut self, claim: &Claim, error: &LaunchError) {
        let class = &claim.spec.node_class_ref.name;
        self.learn(class, learning::after_launch_error(&self.view, claim, error));
        if error.rule.is_none() {
            self.learn(class, learning::after_failed_start(&self.view, claim, &error.message));
        }
        self.provisioner.batch.discard_plan();
        let departures = self.termination.departures();
        self.launcher.give_up_hopeless_launches(&self.view, &mut self.out, departures);
    }

    fn record_misses(&mut self, misses: &[Miss]) {
        for miss in misses {
            let Some((class, learned)) = self.view.index.after_miss(miss, self.view.now.wall)
            else {
                continue;
            };
            self.learn(&class, Some(learned));
            // The plan at hand still counts on the node, or launches one too many.
            if miss.kind == MissKind::Refused || miss.number >= MAX_MISSES {
                self.provisioner.batch.discard_plan();
            }
        }
    }

    fn learn(&mut self, class: &ClassName, learned: Option<Learned>) {
        if let Some(learned) = learned
            && self.view.set_learned(class, learned)
        {
            self.out.queue.enqueue(ReconcileKey::Class(class.clone()));
        }
    }

    /// The uptime at which [`Self::handle`] has to be called, even without inputs.
    pub fn next_alarm(&self) -> Duration {
        let mut alarms = [None; 5];
        if self.view.is_deciding() {
            alarms[0] = self.out.queue.next_alarm();
            alarms[1] = self.provisioner.batch.next_alarm(&self.view.settings);
        }
        if self.view.is_acting() {
            alarms[2] = self.disruption.next_alarm(self.view.now.uptime);
            alarms[3] = self.steering.next_alarm();
            alarms[4] = self.provisioner.forecast.next_alarm(&self.view);
        }
        alarms.into_iter().flatten().fold(self.next_housekeeping, Duration::min)
    }

    pub fn status(&self) -> EngineStatus {
        EngineStatus {
            is_synced: self.view.has_synced() && self.view.sees_workload().is_ok(),
            cluster_match: self.view.cluster_match(),
            nodes: self.view.index.nodes.len(),
            unschedulable_pods: self.provisioner.batch.unschedulable_pods(),
            objects: self.view.watches.object_count(),
            deletions: self.termination.deletions.all(),
        }
    }

    /// The metrics for one scrape. Only the replica in charge has any, so that sums over replicas
    /// come out right.
    pub fn readings(&self, now: Now) -> Readings {
        if !self.view.is_deciding() {
            return Readings::default();
        }
        let budgets = self.disruption.budgets(&self.view, self.termination.departures());
        let mut readings = self.out.metrics.read(&self.view, &budgets, now);
        self.dry_run.add_gauges(&mut readings.meter);
        readings
    }

    /// Takes what has been read out of the engine, once every watch has listed its objects or
    /// failed to.
    pub fn survey(&mut self) -> Option<Survey> {
        if !self.view.has_synced() || !self.provisioner.buffers.have_been_read(&self.view) {
            return None;
        }
        self.view.index.learn_from_nodes(self.view.now.wall);
        Some(Survey {
            workload: self.view.sees_workload(),
            cluster: self.view.cluster().map(|cluster| cluster.name().clone()),
            unreadable: self.view.watches.problems().map(|(_, problem)| problem.clone()).collect(),
            index: std::mem::take(&mut self.view.index),
        })
    }

    /// The index, and whatever would keep a controller from acting. This is `None` until every
    /// watch has listed its objects or failed to.
    pub fn outlook(&self) -> Option<(&Index, Option<NotReady>)> {
        self.view.has_synced().then(|| (&self.view.index, self.view.active_cluster().err()))
    }

    /// The index and the Cluster's name, for the command `migrate`. It fails while a controller
    /// would remove no node either, and is `None` until every watch has listed its objects or failed.
    pub fn index_to_act_on(&self) -> Option<Result<(&Index, &str), NotReady>> {
        if !self.view.has_synced() {
            return None;
        }
        let cluster = self.view.sees_all_protections().and_then(|()| self.view.active_cluster());
        Some(cluster.map(|it| (&self.view.index, it.name().as_str())))
    }

    /// The index and the Cluster's name, for the command `uninstall`. This is `None` until every
    /// watch has listed its objects or failed to.
    pub fn remains(&self) -> Option<Result<(&Index, &str), NotReady>> {
        if !self.view.has_synced() {
            return None;
        }
        Some(self.view.cluster_to_uninstall().map(|it| (&self.view.index, it.name().as_str())))
    }
}
