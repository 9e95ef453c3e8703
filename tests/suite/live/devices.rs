//! Resource claims and gangs, with kube-scheduler's own allocator.

use karpenter_capi::{demo::setup::gang_crds, testkit};
use karpenter_capi_simulator::{Shortfall, objects::has_condition};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::{lanes::*, rig::*};
use crate::{
    claims::{self, claiming, gpu_class, gpus, object, request, selectors, template},
    support::{items, scale, text},
};

const T4: &str = "Standard_NC4as_T4_v3";
const FOUR_T4: &str = "Standard_NC64as_T4_v3";

fn launches(rig: &Rig, pool: &str) -> usize {
    rig.cloud().started.iter().filter(|vm| vm.starts_with(&format!("demo-{pool}-"))).count()
}

fn in_pool(pool: &str, template: Value) -> Value {
    merged(template, json!({"spec": {"nodeSelector": {"karpenter.sh/nodepool": pool}}}))
}

async fn pods_with_claims_are_launched_for_renewed_and_consolidated(rig: &Rig) {
    rig.apply([template("any", gpus(json!({})))]).await;
    let lane = Lane::open(rig, "claims", sized(&[FOUR_T4], "on-demand"), 5, claiming("any")).await;
    let old = lane.settled(2).await;
    assert_eq!(
        old[0]["metadata"]["annotations"]["karpenter.sh/requested-dra-drivers"],
        "gpu.nvidia.com"
    );
    rig.scale("claims", 2).await;
    lane.edit_pool(sized(&[T4], "on-demand")).await;
    lane.await_claims(2, &old, |_| {}).await;
    rig.await_running("claims", 2).await;
}

async fn one_node_shows_that_a_size_is_too_small(rig: &Rig) {
    let large = selectors("$C.memory.isGreaterThan(quantity('20Gi'))");
    rig.apply([template("large", gpus(json!({"selectors": large})))]).await;
    let sizes = ["Standard_NC6s_v3", "Standard_NC12s_v3", "Standard_NV36ads_A10_v5"];
    let mut spec = sized(&sizes, "on-demand");
    spec["limits"] = json!({"cpu": 1000});
    Lane::open(rig, "guess", spec, 3, claiming("large")).await;
    assert!((3..=4).contains(&launches(rig, "guess")), "{:?}", rig.cloud().started);
}

async fn a_gang_waits_for_its_limit_and_is_then_left_in_peace(rig: &Rig) {
    let group = object("scheduling.x-k8s.io/v1alpha1", "PodGroup", "gang", json!({"minMember": 3}));
    let member = json!({"metadata": {"labels": {"scheduling.x-k8s.io/pod-group": "gang"}}});
    let spec = merged(sized(&["Standard_D2s_v5"], "on-demand"), json!({"limits": {"cpu": 4}}));
    rig.apply([
        group,
        deployment("gang", 3, in_pool("gang", merged(solitary(), member))),
        pool("gang", spec),
    ])
    .await;
    rig.await_event("gang-", "FailedScheduling", "needs 3 pods together, and 2 could have a node")
        .await;
    assert_eq!(launches(rig, "gang"), 0);
    let lane = Lane { rig, name: "gang" };
    lane.edit_pool(json!({"limits": {"cpu": 100}})).await;
    rig.await_running("gang", 3).await;
    let node = node_of(&lane.settled(3).await[0]);
    lane.edit_pool(json!({"template": {"metadata": {"labels": {"new": "true"}}}})).await;
    rig.await_event(&node, "DisruptionBlocked", "member of PodGroup default/gang").await;
}

async fn a_request_is_provisioned_in_one_zone_and_consumed(rig: &Rig) {
    let pods = in_pool("asked", solitary());
    rig.apply([pool("asked", sized(&["Standard_F2s_v2"], "on-demand"))]).await;
    rig.apply(request("asked", 2, pods.clone(), json!({"sameZone": "true"}))).await;
    rig.await_reason("ProvisioningRequest", "asked", "Provisioned", "CapacityIsProvisioned").await;
    let claims = Lane { rig, name: "asked" }.claims().await;
    assert!(claims.len() == 2 && claims.iter().all(|it| has_condition(it, "Initialized")));
    let status = rig.get("ProvisioningRequest", "asked").await["status"].take();
    assert_eq!(status["provisioningClassDetails"]["zone"], "westeurope-3");

    let consuming = json!({"metadata": {"annotations": {"autoscaling.x-k8s.io/consume-provisioning-request": "asked"}}});
    rig.apply([deployment("asked", 2, merged(pods, consuming))]).await;
    rig.await_reason("ProvisioningRequest", "asked", "BookingExpired", "CapacityBookingConsumed")
        .await;
    assert_eq!(launches(rig, "asked"), 2);
}

async fn what_azure_grants_in_part_is_given_back(rig: &Rig) {
    let never = json!({"disruption": {"consolidateAfter": "Never"}});
    rig.apply([pool("short", merged(sized(&["Standard_D2as_v5"], "on-demand"), never))]).await;
    rig.apply(request("short", 3, in_pool("short", solitary()), json!({}))).await;
    until("Azure's error in the request, and its nodes to go", async || {
        let request = rig.get("ProvisioningRequest", "short").await;
        assert!(!has_condition(&request, "Provisioned"));
        let is_told = text(&condition(&request, "Provisioned")["message"]).contains("quota");
        (is_told && Lane { rig, name: "short" }.claims().await.is_empty()).then_some(())
    })
    .await;
}

#[tokio::test]
async fn devices_come_from_zero_and_gangs_get_all_or_nothing() {
    let mut rig = Rig::prepare(Setup::default()).await;
    let in_zone = |zone: &str| Shortfall::Allocation {
        size: "Standard_F2s_v2".into(),
        zone: Some(zone.into()),
    };
    let quota = Shortfall::FamilyQuota { family: "standardDASv5Family".into(), limit: 4 };
    rig.cloud().settings.shortfalls = vec![in_zone("1"), in_zone("2"), quota];
    let account = rig.as_service_account().await;
    rig.apply([class(json!({"images": [{"architecture": "amd64", "hyperVGenerations": [1, 2]}]}))])
        .await;
    rig.run(&[&account]);
    // These come after the controller has found them missing.
    rig.await_reason("ClusterAPINodeClass", "default", "Ready", "Ready").await;
    rig.workload.install_crds(&gang_crds()).await.unwrap();
    rig.apply([gpu_class()]).await;
    tokio::join!(
        pods_with_claims_are_launched_for_renewed_and_consolidated(&rig),
        one_node_shows_that_a_size_is_too_small(&rig),
        a_gang_waits_for_its_limit_and_is_then_left_in_peace(&rig),
        a_request_is_provisioned_in_one_zone_and_consumed(&rig),
        what_azure_grants_in_part_is_given_back(&rig),
    );
    assert!(!rig.log().contains("ERROR"), "{}", rig.log());
}

/// Each size has one kind of card, on one or two buses.
fn random_size(random: &mut ChaCha8Rng, number: u32) -> Value {
    let (count, memory) =
        (random.random_range(1..5), format!("{}Gi", 16 << random.random_range(0..3)));
    let on_bus = |bus: u8| {
        let attributes = json!({"type": {"string": "gpu"}, "bus": {"int": bus}});
        json!({"driver": "gpu.nvidia.com", "count": count, "attributes": attributes, "capacity": {"memory": memory}})
    };
    let devices: Vec<_> = (0..random.random_range(1..3)).map(on_bus).collect();
    claims::size(&format!("size-{number}"), random.random_range(4..20), devices.into())
}

fn random_claim(random: &mut ChaCha8Rng) -> Value {
    let mut exact = || {
        let least = [0, 0, 20, 40][random.random_range(0..4)];
        let selectors = selectors(&format!("$C.memory.isGreaterThan(quantity('{least}Gi'))"));
        json!({"deviceClassName": "gpu", "count": random.random_range(1..4), "selectors": selectors})
    };
    let [first, second] = [exact(), exact()];
    let named = |name: &str, request: Value| merged(request, json!({"name": name}));
    match random.random_range(0..6) {
        0 => gpus(merged(first, json!({"allocationMode": "All", "count": null}))),
        1 => {
            merged(gpus(first), json!({"constraints": [{"matchAttribute": "gpu.nvidia.com/bus"}]}))
        }
        2 => {
            json!({"requests": [{"name": "gpu", "firstAvailable": [named("a", first), named("b", second)]}]})
        }
        3 => {
            json!({"requests": [{"name": "a", "exactly": first}, {"name": "b", "exactly": second}]})
        }
        _ => gpus(first),
    }
}

fn node_with_slice(name: &str, size: &Value) -> [Value; 2] {
    let mut devices = Vec::new();
    for kind in items(&size["devices"]) {
        for _ in 0..kind["count"].as_u64().unwrap() {
            let capacity = json!({"memory": {"value": kind["capacity"]["memory"]}});
            devices.push(json!({"name": format!("d{}", devices.len()), "attributes": kind["attributes"], "capacity": capacity}));
        }
    }
    let pool = json!({"name": name, "generation": 1, "resourceSliceCount": 1});
    let slice =
        json!({"driver": "gpu.nvidia.com", "nodeName": name, "pool": pool, "devices": devices});
    let status = json!({
        "capacity": merged(size["capacity"].clone(), json!({"pods": 110})),
        "conditions": [{"type": "Ready", "status": "True"}],
    });
    let metadata = json!({"name": name, "labels": {"planned": name}});
    [
        json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}),
        object("resource.k8s.io/v1", "ResourceSlice", name, slice),
    ]
}

#[tokio::test]
async fn kube_scheduler_allocates_the_claims_of_every_planned_placement() {
    let rig = Rig::prepare(Setup::default()).await;
    rig.apply([gpu_class()]).await;
    let mut total = 0;
    for seed in 0..scale("DEVICE_SEEDS", 4) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let sizes: Vec<_> = (0..4).map(|number| random_size(&mut random, number)).collect();
        let templates: Vec<_> = (0..5)
            .map(|it| template(&format!("s{seed}w{it}"), random_claim(&mut random)))
            .collect();
        let workloads = templates
            .iter()
            .map(name)
            .map(|it| claims::workload(&it, random.random_range(1..5), claiming(&it)));
        let objects = [
            claims::pool_of(sizes.clone(), json!({})),
            vec![gpu_class()],
            templates.clone(),
            workloads.collect(),
        ];
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects.concat()});
        let plan = testkit::plan(list.to_string().as_bytes()).unwrap();

        rig.apply(templates.clone()).await;
        let mut waves = [Vec::new(), Vec::new()];
        for (number, claim) in items(&plan["nodeClaims"]).iter().enumerate() {
            let node = format!("s{seed}n{number}");
            let size = sizes.iter().find(|it| it["name"] == claim["instanceType"]).unwrap();
            for object in node_with_slice(&node, size) {
                rig.workload.create(&object).await.unwrap();
            }
            for pod in
                items(&claim["pods"]).iter().map(|it| text(it).trim_start_matches("default/"))
            {
                let template = templates.iter().find(|it| pod.starts_with(&name(it))).unwrap();
                let metadata = json!({"name": pod, "labels": {"app": "planned"}});
                let own = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"nodeSelector": {"planned": node}}});
                // Other pods could otherwise take one card from each bus.
                let is_free = template["spec"]["spec"]["devices"]["constraints"].is_null();
                waves[usize::from(is_free)]
                    .push(claims::pod_template(merged(claiming(&name(template)), own)));
            }
        }
        for wave in waves {
            total += wave.len();
            rig.apply(wave).await;
            rig.await_running("planned", total).await;
        }
    }
    assert!(total > 20, "{total}");
}
