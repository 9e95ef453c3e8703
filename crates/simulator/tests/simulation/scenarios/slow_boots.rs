//! Where nodes take minutes to boot: buying ahead, and what a move must be worth.

use std::collections::{BTreeMap, BTreeSet};

use karpenter_capi_core::model::keys;

use super::*;

fn with_slow_boots(spec: Value) -> World {
    let mut world = empty(|cloud| cloud.boot_time = minutes(3)..minutes(4));
    world.patch("NodePool", "default", &json!({"spec": spec}));
    world.deploy(App { demand: [1000, 1000], ..App::new("web", 4) });
    world.run_for(minutes(10)).unwrap();
    world
}

/// Two more pods every 15 s. Returns how many pods had to wait, summed over those steps.
fn grow(world: &mut World, steps: usize) -> usize {
    let mut waiting = 0;
    for _ in 0..steps {
        let mut replicas = 0;
        world.change_app("web", |app| {
            app.replicas += 2;
            replicas = app.replicas;
        });
        world.run_for(seconds(15)).unwrap();
        waiting += replicas - world.ready_pods("web");
    }
    waiting
}

fn bought_ahead(world: &World) -> usize {
    let claims = world.list("NodeClaim");
    claims.iter().filter(|it| it["metadata"]["annotations"][keys::BOUGHT_AHEAD].is_string()).count()
}

fn cpus(world: &World) -> u32 {
    let pool = world.get("NodePool", "default").unwrap();
    text(&pool["status"]["resources"]["cpu"]).parse().unwrap()
}

#[test]
fn a_ramp_is_bought_ahead_and_what_is_left_over_goes_when_it_stops() {
    let mut world = with_slow_boots(json!({}));
    grow(&mut world, 24);
    // Without buying ahead, the 28 pods of the last boot would be waiting at each step.
    let waiting = grow(&mut world, 8) / 8;
    assert!(waiting < 20 && bought_ahead(&world) > 0, "{waiting} pods wait");
    let expecting = condition(&world, "NodePool", "default", "ExpectingPods");
    assert!(text(&expecting["message"]).contains("recent growth"), "{expecting}");

    let launched = world.tally("VMs");
    world.run_for(minutes(8)).unwrap();
    assert!(condition(&world, "NodePool", "default", "ExpectingPods").is_null());
    assert_eq!(world.ready_pods("web"), 68);
    assert!(world.tally("VMs") <= launched + 2, "it went on buying");
    world.settle().unwrap();
    assert!(cpus(&world) <= 84, "{} CPUs for 68", cpus(&world));
}

#[test]
fn neither_a_burst_nor_a_rollout_nor_a_ramp_with_quick_boots_is_bought_ahead() {
    let mut world = with_slow_boots(json!({}));
    world.change_app("web", |app| app.replicas = 60);
    world.run_for(minutes(6)).unwrap();
    relabel(&mut world, "default");
    world.run_for(minutes(20)).unwrap();
    assert!(world.tally("evictions") > 0);
    assert_eq!(world.writes(&["ExpectingPods"]).len() + bought_ahead(&world), 0);

    let mut world = running(json!({}), [App { demand: [1000, 1000], ..App::new("web", 4) }]);
    grow(&mut world, 16);
    assert_eq!(bought_ahead(&world), 0);
}

#[test]
fn buying_ahead_leaves_the_last_of_a_limit_to_real_pods() {
    let mut world = with_slow_boots(json!({"limits": {"cpu": "40"}}));
    grow(&mut world, 11);
    assert!(bought_ahead(&world) > 0 && (30..=36).contains(&cpus(&world)), "{}", cpus(&world));
}

#[test]
fn a_node_of_short_jobs_runs_dry_and_a_long_job_moves_only_if_that_pays() {
    let job = |name| App {
        owner: Owner::Job { backoff_limit: 6 },
        demand: [100, 1000],
        ..App::new(name, 1)
    };
    let mut world = running(json!({}), [App::apart("web", 2)]);
    for name in ["first", "second"] {
        world.deploy(job(name));
        world.run_for(seconds(10)).unwrap();
    }
    let pods = (world.pods("first"), world.pods("second"));
    assert_ne!(node_of(&world, "first"), node_of(&world, "second"));
    world.change_app("web", |app| app.replicas = 0);
    world.run_for(minutes(2)).unwrap();
    let is_surplus =
        |node: &&std::rc::Rc<Value>| node["spec"]["taints"][0]["key"] == keys::SURPLUS_TAINT;
    let surplus: Vec<_> = world.list("Node").iter().filter(is_surplus).cloned().collect();
    assert_eq!(surplus.len(), 1);
    world.deploy(job("third"));
    world.run_for(minutes(50)).unwrap();
    assert_ne!(node_of(&world, "third"), objects::name(&surplus[0]));
    assert_eq!((world.pods("first"), world.pods("second")), pods);
    assert_said(&world, &["is left to finish"]);

    world.run_for(minutes(30)).unwrap();
    assert_eq!(world.vms().len(), 1);
}

#[test]
fn a_booting_node_is_cancelled_once_its_pods_are_gone_unless_its_pool_would_keep_it() {
    for (consolidate_after, is_cancelled) in [("0s", true), ("10m", false), ("Never", false)] {
        let mut world =
            with_slow_boots(json!({"disruption": {"consolidateAfter": consolidate_after}}));
        let before = world.list("NodeClaim").len();
        world.deploy(App { demand: [7000, 1000], ..App::new("burst", 1) });
        world.run_for(seconds(70)).unwrap();
        assert_eq!(world.list("NodeClaim").len(), before + 1, "its pod still waits");
        world.change_app("burst", |app| app.replicas = 0);
        world.run_for(seconds(20)).unwrap();
        assert!(world.writes(&["no pod needs it any more"]).is_empty(), "it may come back");
        world.run_for(seconds(100)).unwrap();
        let left = world.list("NodeClaim").len() - before;
        assert_eq!(left, usize::from(!is_cancelled), "{consolidate_after}");
        world.settle().unwrap();
    }
}

#[test]
fn the_audit_notices_a_launch_that_is_cancelled_while_a_pod_needs_it() {
    let mut world = with_slow_boots(json!({}));
    world.deploy(App { demand: [7000, 1000], ..App::new("burst", 1) });
    world.run_for(seconds(30)).unwrap();
    world.plant(Sabotage::ForgetWaitingPods);
    for pod in world.list("Pod") {
        world.patch(
            "Pod",
            objects::name(&pod),
            &json!({"metadata": {"labels": {"seen": "again"}}}),
        );
    }
    let broken = world.run_for(minutes(2)).unwrap_err();
    assert!(broken.contains("nothing was wrong with it"), "{broken}");
}

#[test]
fn while_pods_keep_coming_launches_are_an_eighth_of_a_boot_apart() {
    let mut world = with_slow_boots(json!({}));
    grow(&mut world, 8);
    let mut launches = Vec::new();
    for _ in 0..40 {
        world.change_app("web", |app| app.replicas += 2);
        let before = world.list("NodeClaim").len();
        world.run_for(seconds(3)).unwrap();
        if world.list("NodeClaim").len() > before {
            launches.push(world.now());
        }
    }
    let gaps: Vec<_> = launches.windows(2).map(|pair| (pair[1] - pair[0]).as_secs()).collect();
    assert!(gaps.len() >= 2 && gaps.iter().all(|gap| (20..=45).contains(gap)), "{gaps:?}");
}

#[test]
fn replicas_that_come_back_to_their_peak_are_expected_to_do_so_again() {
    let mut world = with_slow_boots(json!({}));
    for replicas in [40, 4, 40, 4] {
        world.change_app("web", |app| app.replicas = replicas);
        world.run_for(minutes(4)).unwrap();
    }
    let expecting = condition(&world, "NodePool", "default", "ExpectingPods");
    assert!(text(&expecting["message"]).contains("returning to a recent peak"), "{expecting}");
}

#[test]
fn the_pods_that_are_marked_to_go_first_leave_their_spread_even() {
    let mut world = with_slow_boots(json!({}));
    let spread =
        App { placement: Placement::Spread, demand: [1000, 1000], ..App::new("zonal", 36) };
    world.deploy(spread);
    world.change_app("web", |app| app.replicas = 40);
    world.run_for(minutes(10)).unwrap();
    for _ in 0..6 {
        world.change_app("web", |app| app.replicas -= 2);
        world.run_for(seconds(15)).unwrap();
    }
    let is_marked = |pod: &str| {
        world.get("Pod", pod).unwrap()["metadata"]["annotations"][keys::POD_DELETION_COST] == "-1"
    };
    let web = world.pods("web");
    let is_chosen = |node: &String| web.iter().any(|(pod, on)| on == node && is_marked(pod));
    assert!(world.pods("zonal").iter().any(|(_, node)| is_chosen(node)));
    let mut unmarked = BTreeMap::<_, usize>::new();
    for (pod, node) in world.pods("zonal") {
        let zone = world.get("Node", &node).unwrap()["metadata"]["labels"][keys::ZONE].to_string();
        *unmarked.entry(zone).or_default() += usize::from(!is_marked(&pod));
    }
    let counts: Vec<_> = unmarked.into_values().collect();
    assert_eq!(counts, [counts[0]; 3]);
}

/// The pods that are nominated to nodes that have opened.
fn nominations(world: &World) -> BTreeMap<String, String> {
    let pods = world.list("Pod");
    let nominated = pods.iter().filter_map(|pod| {
        let node = pod["status"]["nominatedNodeName"].as_str()?;
        let is_open = !world.get("Node", node)?["spec"].to_string().contains(keys::HOLD_TAINT);
        is_open.then(|| (text(&pod["metadata"]["name"]).into(), node.into()))
    });
    nominated.collect()
}

/// The first node of a batch has just opened, and the scheduler has bound no pod to it.
fn with_scheduler_behind() -> World {
    let mut world = empty(|cloud| cloud.boot_time = minutes(3)..minutes(4));
    world.deploy(App { demand: [1000, 1000], ..App::new("web", 60) });
    world.deploy(App::apart("edge", 8));
    world.run_for(minutes(1)).unwrap();
    world.stall_scheduler(true);
    world.run_until(minutes(4), |world| !nominations(world).is_empty()).unwrap();
    world
}

#[test]
fn nominations_last_while_the_scheduler_works_through_them_but_not_for_ever() {
    for (busy_minutes, idle_minutes, are_kept) in [(3, 0, true), (3, 2, false), (7, 0, false)] {
        let mut world = with_scheduler_behind();
        for _ in 0..busy_minutes * 2 {
            world.schedule_one_pod();
            world.run_for(seconds(30)).unwrap();
        }
        world.run_for(minutes(idle_minutes)).unwrap();
        let bound = [world.pods("web"), world.pods("edge")].concat();
        let mut waiting = nominations(&world);
        waiting.retain(|pod, _| bound.iter().all(|(it, _)| it != pod));
        let expected = if are_kept { 68 - bound.len() } else { 0 };
        assert_eq!(waiting.len(), expected, "busy for {busy_minutes}m, idle for {idle_minutes}m");
    }
}

#[test]
fn pods_keep_the_node_that_has_opened_for_them_while_the_scheduler_is_behind() {
    let mut world = with_scheduler_behind();
    let mut promised = nominations(&world);
    // A nomination lasts for a minute.
    for _ in 0..50 {
        world.run_for(seconds(1)).unwrap();
        let now = nominations(&world);
        assert!(
            promised.iter().all(|(pod, node)| now.get(pod) == Some(node)),
            "{promised:?}\n{now:?}"
        );
        promised = now;
    }
    let nodes: BTreeSet<_> = promised.values().collect();
    assert!(nodes.len() >= 4, "only {nodes:?} got pods");
    world.stall_scheduler(false);
    world.settle().unwrap();
    assert_eq!([world.ready_pods("web"), world.ready_pods("edge")], [60, 8]);
}

#[test]
fn a_spread_reaches_every_zone_though_one_zone_has_its_node_long_before_the_others() {
    let mut world = empty(|cloud| {
        cloud.boot_time = seconds(90)..seconds(91);
        cloud.concurrency = 1;
    });
    world.deploy(App { placement: Placement::Spread, ..App::new("web", 3) });
    world.run_until(minutes(6), |world| world.ready_pods("web") == 3).unwrap();
    let nodes: BTreeSet<_> = world.pods("web").into_iter().map(|(_, node)| node).collect();
    let zone = |node: &String| {
        world.get("Node", node).unwrap()["metadata"]["labels"][keys::ZONE].to_string()
    };
    assert_eq!(nodes.iter().map(zone).collect::<BTreeSet<_>>().len(), 3);
}

#[test]
fn a_node_waits_no_longer_than_four_minutes_for_the_other_zones() {
    let mut world = empty(|cloud| {
        cloud.boot_time = minutes(3)..seconds(181);
        cloud.concurrency = 1;
    });
    world.deploy(App { placement: Placement::Spread, ..App::new("web", 3) });
    // The nodes come after about three, six and nine minutes.
    world.run_for(minutes(6)).unwrap();
    assert_eq!(world.ready_pods("web"), 0);
    world.run_for(minutes(2)).unwrap();
    assert!(world.ready_pods("web") > 0);
}

#[test]
fn nodes_drain_together_only_if_their_pods_fit_in_any_order() {
    // A pod of 2 CPUs would take the roomier node that stays, and leave none for a pod of 4.
    for (second_pod, drained_together) in [(2000, 1), (500, 2)] {
        let mut world = empty(|cloud| cloud.boot_time = minutes(3)..minutes(4));
        let size = json!({"key": keys::INSTANCE_TYPE, "operator": "In", "values": ["size-8-32"]});
        let spec = json!({"template": {"spec": {"requirements": [size]}}});
        world.patch("NodePool", "default", &json!({"spec": merged(spec, never_consolidated())}));
        let stays = Some(DO_NOT_DISRUPT);
        let pods = [(2200, stays), (4200, stays), (4000, None), (second_pod, None)];
        // Each pod gets a node of its own, since a filler takes the rest of it.
        for (at, (cpu, annotation)) in pods.into_iter().enumerate() {
            world.deploy(App {
                demand: [cpu, 1000],
                annotation,
                ..App::new(&format!("app{at}"), 1)
            });
            world.deploy(App { demand: [7400 - cpu, 1000], ..App::new(&format!("filler{at}"), 1) });
            world.run_for(minutes(10)).unwrap();
        }
        for at in 0..pods.len() {
            world.change_app(&format!("filler{at}"), |app| app.replicas = 0);
        }
        world.run_for(minutes(40)).unwrap();
        assert_eq!(world.vms().len(), 4);

        let at_once = json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]});
        world.patch("NodePool", "default", &json!({"spec": {"disruption": at_once}}));
        let moving = |world: &World| {
            let claims = world.list("NodeClaim");
            claims.iter().filter(|it| it["metadata"]["annotations"][MOVE].is_string()).count()
        };
        world.run_until(minutes(5), |world| moving(world) > 0).unwrap();
        world.run_for(seconds(1)).unwrap();
        assert_eq!(moving(&world), drained_together, "{second_pod}");
    }
}

#[test]
fn a_node_that_is_far_too_large_is_replaced_soon_after_the_load_has_fallen() {
    let mut world = empty(|cloud| cloud.boot_time = minutes(3)..minutes(4));
    world.deploy(App::apart("edge", 6));
    world.deploy(App { demand: [6000, 1000], ..App::new("web", 6) });
    world.run_for(minutes(60)).unwrap();
    assert_eq!((world.vms().len(), cpus(&world)), (6, 48));
    world.change_app("web", |app| app.replicas = 0);
    world.run_until(minutes(12), |world| cpus(world) < 48).unwrap();
}

fn is_any_node_moving(world: &World) -> bool {
    world.list("NodeClaim").iter().any(|it| it["metadata"]["annotations"][MOVE].is_string())
}

fn of_one_size() -> World {
    let mut world = empty(|cloud| cloud.boot_time = minutes(5)..minutes(6));
    let size = json!({"key": keys::INSTANCE_TYPE, "operator": "In", "values": ["size-8-32"]});
    let spec = json!({"template": {"spec": {"requirements": [size]}}});
    world.patch("NodePool", "default", &json!({"spec": merged(spec, budget("100%"))}));
    world
}

#[test]
fn a_replica_is_not_moved_while_others_of_its_spread_wait_for_their_nodes() {
    let mut world = of_one_size();
    world.deploy(App { placement: Placement::Spread, demand: [7000, 1000], ..App::new("web", 3) });
    world.run_for(minutes(20)).unwrap();
    world.change_app("web", |app| app.replicas = 6);
    world.run_for(minutes(1)).unwrap();
    relabel(&mut world, "default");
    world.run_until(minutes(20), is_any_node_moving).unwrap();
    assert_eq!(world.pods("web").len(), 6, "a replica still waits");
}

#[test]
fn a_pool_keeps_its_room_until_the_last_node_for_spreading_pods_has_come() {
    let mut world = of_one_size();
    world.deploy(App { demand: [6500, 1000], ..App::new("large", 33) });
    world.deploy(App { demand: [900, 1000], ..App::new("small", 33) });
    world.run_for(minutes(30)).unwrap();
    world.cloud().boot_time = minutes(12)..minutes(13);
    world.change_app("large", |app| app.replicas = 3);
    world.deploy(App { placement: Placement::Spread, demand: [7300, 1000], ..App::new("web", 3) });
    world.run_until(minutes(40), |world| world.tally("evictions") > 0).unwrap();
    assert_eq!(world.ready_pods("web"), 3);
}

#[test]
fn a_drifted_node_does_not_wait_for_a_spread_that_keeps_growing() {
    let mut world = of_one_size();
    world.deploy(App { placement: Placement::Spread, demand: [7000, 1000], ..App::new("web", 3) });
    world.run_for(minutes(20)).unwrap();
    let mut waited = 0;
    while !is_any_node_moving(&world) && waited < 30 {
        world.change_app("web", |app| app.replicas += 3);
        world.run_for(minutes(1)).unwrap();
        if waited == 0 {
            relabel(&mut world, "default");
        }
        waited += 1;
    }
    assert!((15..18).contains(&waited), "{waited} minutes");
}

#[test]
fn a_replacement_does_not_pass_a_limit_for_which_pods_wait() {
    let mut world = of_one_size();
    world.patch("NodePool", "default", &json!({"spec": {"limits": {"cpu": "24"}}}));
    world.deploy(App { demand: [1000, 1000], ..App::new("web", 30) });
    world.run_for(minutes(20)).unwrap();
    relabel(&mut world, "default");
    world.run_for(minutes(30)).unwrap();
    assert_eq!((cpus(&world), world.tally("VMs")), (24, 3));

    let old = world.vms();
    world.change_app("web", |app| app.replicas = 21);
    world.run_until(minutes(60), |world| survivors(world, &old) == 0).unwrap();
}
