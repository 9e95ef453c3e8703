"""The scenarios. NodeClasses share what they learn, so each has its own quota families."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from arm import Refusal, Vm, over_quota, too_many_requests, zonal_allocation_failed
from kube import Json, condition, name_of
from lane import SPOT, Lane, one_of, sizes
from nodes import files_of
from stage import CLUSTER, until

Play = Callable[[Lane], None]
WITH_EXTENSION = {"disableVMBootstrapExtension": False}


@dataclass
class Scenario:
    play: Play
    #: It cannot share its time with another. Such scenarios run last, in this file's order.
    alone: bool = False
    #: It mostly waits, and goes on beside those.
    slow: bool = False
    unlisted: tuple[str, ...] = ()
    restricted: tuple[str, ...] = ()


SCENARIOS: dict[str, Scenario] = {}


def scenario(**traits: Any) -> Callable[[Play], Play]:
    def register(play: Play) -> Play:
        SCENARIOS[play.__name__.replace("_", "")] = Scenario(play, **traits)
        return play

    return register


def minutes(shortage: Json) -> int:
    since, end = (datetime.fromisoformat(shortage[it]) for it in ("since", "until"))
    return round((end - since).total_seconds() / 60)


def expect_no_drift(lane: Lane) -> None:
    drifted = [
        condition(it, "Drifted")["message"]
        for it in lane.own("NodeClaim")
        if condition(it, "Drifted")
    ]
    lane.expect(not drifted, f"drifted by itself: {drifted}")


def family_quota(lane: Lane, limits: Callable[[str], int]) -> None:
    def refuse(vm: Vm) -> Refusal | None:
        family = lane.azure.family(vm)
        used = sum(lane.azure.cpus(it) for it in lane.vms() if lane.azure.family(it) == family)
        return over_quota(f"{family} Cores", limits(family), used, lane.azure.cpus(vm))

    lane.weather.refuse = refuse


def fail_first_zone(lane: Lane) -> None:
    def fail(vm: Vm) -> Refusal | None:
        first = (lane.created() or [vm])[0]
        return zonal_allocation_failed() if (vm.size, vm.zone) == (first.size, first.zone) else None

    lane.weather.fail_later = fail


def expect_zonal_shortage(lane: Lane) -> None:
    first, learned = lane.created()[0], lane.learned("shortages")
    failed_at = next(at for at, vm in lane.azure.failed if vm is first)
    lane.say(
        f"{first} failed; its Machine was deleted "
        f"{lane.first('Machine', first.name, 'deleting') - failed_at:.0f} s later"
    )
    is_right = [(it.get("zone"), minutes(it)) for it in learned] == [
        (f"westeurope-{first.zone}", 60)
    ]
    lane.expect(is_right, f"a zonal shortage was learned as {learned}")


@scenario()
def scale(lane: Lane) -> None:
    lane.open(is_hasty=False)
    lane.scale(6, "2")
    lane.await_running(6)
    vm = lane.vms()[0]
    steps = {
        "Machine": lane.first("Machine", vm.name),
        "AzureMachine": lane.first("AzureMachine", vm.name),
        "bootstrap data": lane.first("Machine", vm.name, "has-data"),
        "VM PUT": vm.created,
        "Node": lane.first("Node", vm.name),
        "providerID": lane.first("Machine", vm.name, "has-id"),
    }
    lane.say(", ".join(f"{step} +{at - lane.began:.0f} s" for step, at in steps.items()))
    settings = json.loads(files_of(vm)["/etc/kubernetes/azure.json"])
    lane.expect(settings["resourceGroup"] == CLUSTER, "the VM did not get CAPZ's azure.json")
    for command in ("doctor", "status"):
        answer = lane.stage.ask(command)
        (lane.stage.out / f"{command}.txt").write_text(answer.stdout + answer.stderr)
        lane.say(f"{command} exits with {answer.returncode}")
    lane.hold(30)
    expect_no_drift(lane)
    lane.expect(len(lane.created()) == len(lane.vms()), "a VM was replaced")


@scenario(slow=True)
def cancelled(lane: Lane) -> None:
    """The pod goes while Azure is still creating its VM."""
    lane.open(sizes("E4s_v3"))
    lane.weather.create_time = 480
    lane.scale(1)
    until("a VM", lane.vms, 120)
    # Until then, nothing shows that boots are slow.
    lane.hold(60)
    lane.scale(0)
    lane.await_nothing_left()
    was_cancelled = lane.now() < lane.created()[0].created + lane.weather.create_time / 2
    lane.expect(was_cancelled, "the VM was kept until it had booted")


def lose_vm(lane: Lane, lose: Callable[[Vm], None]) -> None:
    lane.scale(2)
    lane.await_running(2)
    vm, lane.began = lane.vms()[0], lane.now()
    lane.say(f"losing {vm}, evictionPolicy {vm.body['properties'].get('evictionPolicy')}")
    lose(vm)
    lane.await_running(2)
    noticed = lane.first("Node", vm.name, "Ready=Unknown")
    lane.say(
        f"Node Unknown at +{noticed - lane.began:.0f} s, replacement's PUT at "
        f"+{lane.created()[-1].created - lane.began:.0f} s"
    )
    until(
        "the lost VM's remains to go", lambda: not [it for it in lane.leftovers() if vm.name in it]
    )
    lane.expect(len(lane.created()) == 3, f"{len(lane.created())} VMs were made for 3")


@scenario()
def spot_gone(lane: Lane) -> None:
    lane.open(SPOT, sizes("E4s_v3"))
    lose_vm(lane, lambda vm: lane.azure.vanish(vm.name))
    lane.expect(all(vm.is_spot for vm in lane.created()), "a VM is not spot")


@scenario()
def spot_stopped(lane: Lane) -> None:
    lane.open(SPOT, sizes("E4s_v3"), machine={"spotVMOptions": {"maxPrice": "0.5"}})
    lose_vm(lane, lambda vm: setattr(vm, "power", "deallocated"))


@scenario()
def vm_deleted(lane: Lane) -> None:
    lane.open(sizes("E4s_v3"))
    lose_vm(lane, lambda vm: lane.azure.vanish(vm.name))


@scenario()
def quota(lane: Lane) -> None:
    lane.open(sizes("D4as_v4", "E4s_v3"))
    family_quota(lane, lambda family: 10 if family == "standardDASv4Family" else 100)
    lane.scale(6)
    lane.await_running(6)
    first = lane.refused()[0]
    lane.say(
        f"deleted {lane.first('Machine', first.name, 'deleting') - first.created:.1f} s "
        f"after the 409; learned {lane.learned('quotas')}"
    )
    lane.expect(len(lane.created()) == 6, f"{len(lane.created())} VMs were made for 6")
    lane.expect(
        sum(vm.size == "Standard_D4as_v4" for vm in lane.vms()) == 2,
        "the cheaper family's quota is not used up",
    )


@scenario()
def quota_limit(lane: Lane) -> None:
    """A refused launch has no VM, but Azure keeps its NIC for three minutes. The pool has
    room for the fallback only.
    """
    lane.open(sizes("D4ds_v4", "E4s_v3"), cpu_limit=8)
    lane.weather.nic_reservation = 180
    family_quota(lane, lambda family: 0 if family == "standardDDSv4Family" else 100)
    lane.scale(2)
    lane.await_running(2, 600)
    wait = lane.created()[0].created - lane.refused()[0].created
    lane.expect(
        wait < 120,
        f"the fallback came {wait:.0f} s after the refusal: {set(lane.events('FailedScheduling'))}",
    )


@scenario(slow=True)
def quota_held(lane: Lane) -> None:
    """While the refused launch waits for its NIC to be freed, a pod comes that the
    untouched quota has room for.
    """
    lane.open(sizes("E8ds_v5", "E4ds_v5"))
    lane.weather.nic_reservation = 180
    family_quota(lane, lambda family: 6)
    lane.scale(1, "7")
    until(
        "CAPZ to reach the NIC",
        lambda: any(
            condition(it, "VMRunning").get("reason") == "Deleted" for it in lane.own("AzureMachine")
        ),
    )
    lane.scale(1, "3")
    until("a second claim", lambda: lane.claims_made() > 1, 600)
    wait, freed = (
        lane.now() - lane.began,
        lane.first("AzureMachine", lane.refused()[0].name, "gone") - lane.began,
    )
    lane.expect(
        wait < 60,
        f"none of the quota was in use, but the pod waited {wait:.0f} s for a claim; the "
        f"refused machine went at {freed:.0f} s",
    )


@scenario()
def zonal(lane: Lane) -> None:
    lane.open(sizes("D4s_v4"))
    fail_first_zone(lane)
    lane.scale(1)
    lane.await_running(1)
    expect_zonal_shortage(lane)


@scenario()
def zonal_extension(lane: Lane) -> None:
    lane.open(sizes("E4s_v4"), machine=WITH_EXTENSION)
    fail_first_zone(lane)
    lane.scale(1)
    lane.await_running(1)
    expect_zonal_shortage(lane)


@scenario(restricted=("Standard_D4d_v4",))
def restricted(lane: Lane) -> None:
    lane.open(sizes("D4d_v4", "E4s_v3"))
    lane.scale(2)
    lane.await_running(2)
    learned = lane.learned("shortages")
    lane.expect(
        [minutes(it) for it in learned] == [23 * 60], f"SkuNotAvailable was learned as {learned}"
    )


@scenario(slow=True, unlisted=("Standard_D4ads_v5", "Standard_D4lds_v5", "Standard_E4_v5"))
def unlisted(lane: Lane) -> None:
    """The built-in catalog has sizes that this subscription's SKU list lacks."""
    lane.open(sizes("D4ads_v5", "D4lds_v5", "E4_v5", "E4s_v3"))
    lane.scale(4)
    lane.await_running(4, 600)
    learned, life = lane.learned("shortages"), lane.stage.lives["ClusterAPINodeClass", lane.name]
    lane.say(f"VM PUTs at {[round(vm.created - lane.began) for vm in lane.created()]}")
    lane.expect(
        not any("NodesJoin" in text for _, text in life),
        "unlisted sizes stopped the whole blueprint",
    )
    waits = {it["instanceType"]: minutes(it) for it in learned}
    lane.expect(
        all(wait > 60 for wait in waits.values()),
        f"sizes that CAPZ will refuse for a day are tried again after {waits} minutes",
    )


@scenario()
def throttled(lane: Lane) -> None:
    lane.open(sizes("E4s_v3"))
    lane.weather.throttle = lambda method, kind: (
        too_many_requests(30) if (method, kind) == ("PUT", "virtualMachines") else None
    )
    lane.scale(2)
    until(
        "a claim to tell of it",
        lambda: any(
            "too many" in condition(it, "Launched").get("message", "")
            for it in lane.own("NodeClaim")
        ),
    )
    lane.hold(45)
    puts = sum(
        count
        for (name, *call), count in list(lane.azure.requests.items())
        if name.startswith(lane.prefix) and call == ["PUT", "virtualMachines"]
    )
    lane.say(
        f"CAPZ sent {puts} PUTs; claims say "
        f"{ {condition(it, 'Launched').get('message') for it in lane.own('NodeClaim')} }"
    )
    lane.weather.throttle = lambda method, kind: None
    lane.await_running(2)
    lane.expect(
        lane.claims_made() == 2 and not lane.learned("shortages"),
        "throttling was taken for a refusal",
    )


@scenario(slow=True)
def throttled_poll(lane: Lane) -> None:
    """One throttled poll makes CAPZ forget the operation, which then fails."""
    lane.open(sizes("E4a_v4", "E4s_v3"))
    polls = iter([too_many_requests(10)])
    lane.weather.create_time = 60
    lane.weather.throttle = lambda method, kind: (
        next(polls, None) if kind == "operations" and lane.vms() else None
    )
    fail_first_zone(lane)
    lane.scale(1)
    lane.await_running(1, 1200)
    first = lane.created()[0]
    wait = lane.first("Machine", first.name, "deleting") - next(
        at for at, vm in lane.azure.failed if vm is first
    )
    lane.expect(
        wait < 120,
        f"a VM that had failed was kept for {wait:.0f} s; learned {lane.learned('shortages')}",
    )


@scenario()
def extension(lane: Lane) -> None:
    lane.open(sizes("E4s_v3"), machine=WITH_EXTENSION)
    lane.weather.join_time = 45
    lane.scale(2)
    lane.await_running(2)
    lane.expect(lane.claims_made() == 2, "a node was replaced")


@scenario(slow=True)
def bootstrap_fails(lane: Lane) -> None:
    """kubeadm fails on every node, until the fault is mended."""
    lane.open(sizes("D4_v4", "D4_v5", "D4a_v4", "E4_v4"), machine=WITH_EXTENSION)
    lane.weather.join_time, lane.weather.extension_fails, lane.weather.extension_time = (
        None,
        True,
        30,
    )
    lane.scale(1)
    until(
        "the blueprint to be stopped",
        lambda: condition(lane.node_class(), "NodesJoin").get("status") == "False",
        600,
    )
    lane.say(f"stopped: {condition(lane.node_class(), 'NodesJoin')['message']}")
    lane.say(f"claims were told {set(lane.events('InsufficientCapacityError'))}")
    lane.weather.join_time, lane.weather.extension_fails = 15, False
    blamed = [it["instanceType"] for it in lane.learned("shortages")]
    lane.expect(not blamed, f"a failed bootstrap was blamed on the sizes {blamed}")
    lane.began = lane.now()
    lane.await_running(1, 900)


@scenario()
def agent_fails(lane: Lane) -> None:
    """The template's own extension fails on a VM whose kubelet joins a little later."""
    agent = {"name": "MonitorAgent", "publisher": "Example", "version": "1.0"}
    lane.open(sizes("D4d_v5", "E4d_v5"), machine={"vmExtensions": [agent]})
    lane.weather.join_time, lane.weather.extension_fails, lane.weather.extension_time = 90, True, 5
    lane.scale(1)
    until("a node, or a second VM", lambda: lane.running() or len(lane.created()) > 1)
    lane.expect(
        lane.running(),
        f"a VM that was booting was deleted: {set(lane.events('InsufficientCapacityError'))}",
    )


@scenario()
def subnet(lane: Lane) -> None:
    lane.open(sizes("E4s_v3"), machine={"networkInterfaces": [{"subnetName": "small"}]})
    lane.weather.addresses = 2
    lane.scale(4)
    lane.await_running(2)
    lane.hold(45)
    learned = lane.learned("shortages")
    lane.expect(
        [(it.get("subnet"), minutes(it)) for it in learned] == [("small", 5)],
        f"a full subnet was learned as {learned}",
    )
    lane.expect(len(lane.created()) == 2, f"{len(lane.created())} VMs were made for 2 addresses")


@scenario()
def subnet_race(lane: Lane) -> None:
    """More launches than addresses, while each NIC takes CAPZ two passes."""
    lane.open(sizes("E4s_v3"), machine={"networkInterfaces": [{"subnetName": "slow"}]})
    lane.weather.addresses, lane.weather.nic_time = 3, 4
    lane.scale(5)
    until("the full subnet to be learned", lambda: lane.learned("shortages"))
    lane.hold(120)
    lane.expect(
        lane.running() == 3,
        f"the subnet has 3 addresses, but {lane.running()} pods run two minutes after it was full",
    )


@scenario()
def drift(lane: Lane) -> None:
    disks = [{"nameSuffix": "data", "diskSizeGB": 32}]
    lane.open(
        sizes("E4s_v3"),
        machine={"dataDisks": disks, "subnetName": "node-subnet", "acceleratedNetworking": True},
    )
    lane.scale(1)
    lane.await_running(1)
    same, other = lane.workers("AzureMachineTemplate"), lane.workers("AzureMachineTemplate")
    same["spec"]["template"]["spec"] |= {
        "dataDisks": disks,
        "subnetName": "node-subnet",
        "acceleratedNetworking": True,
    }
    other["spec"]["template"]["spec"]["osDisk"]["diskSizeGB"] = 77
    for suffix, template in (("same", same), ("other", other)):
        expect_no_drift(lane)
        template["metadata"]["name"] += f"-{suffix}"
        lane.stage.apply(template)
        reference = {"infrastructureRef": {"name": name_of(template)}}
        lane.api.patch(
            "MachineDeployment", lane.deployment, {"spec": {"template": {"spec": reference}}}
        )
        lane.began = lane.now()
        lane.hold(20)
    lane.say(
        f"drifted: {[condition(it, 'Drifted').get('message') for it in lane.own('NodeClaim')]}"
    )
    until("the old VM to go", lambda: lane.created()[0].deleted)
    lane.await_running(1)
    disk_sizes = [
        vm.body["properties"]["storageProfile"]["osDisk"]["diskSizeGB"] for vm in lane.created()
    ]
    lane.expect(disk_sizes == [128, 77], f"the VMs had disks of {disk_sizes} GB")


def fail_unseen(lane: Lane) -> None:
    fail_first_zone(lane)
    lane.scale(1)
    until("a VM", lane.vms)
    lane.stage.stop("product")
    until(
        "CAPZ to find the failed VM",
        lambda: lane.own("AzureMachine")[0].get("status", {}).get("vmState") == "Failed",
    )
    lane.hold(5)
    lane.stage.start_product()
    lane.await_running(1)
    expect_zonal_shortage(lane)


@scenario(alone=True)
def unseen(lane: Lane) -> None:
    """The allocation fails while the product restarts, so that only CAPZ's Event has the cause."""
    lane.open(sizes("D4s_v5", "E4s_v3"))
    fail_unseen(lane)


@scenario(alone=True)
def unseen_extension(lane: Lane) -> None:
    lane.open(sizes("D4ds_v5", "E4s_v3"), machine=WITH_EXTENSION)
    fail_unseen(lane)


@scenario(alone=True)
def burst(lane: Lane) -> None:
    lane.open(sizes("E4s_v3"))
    lane.weather.create_time = 60
    lane.scale(40)
    lane.await_running(40, 900)
    starts = sorted(vm.created - lane.began for vm in lane.created())
    at_once = max(sum(start <= other < start + 60 for other in starts) for start in starts)
    lane.say(
        f"VM PUTs from +{starts[0]:.0f} to +{starts[-1]:.0f} s; {at_once} were being "
        "created at once"
    )
    lane.expect(len(starts) == 40, f"{len(starts)} VMs were made for 40")


@scenario(alone=True)
def burst_quota(lane: Lane) -> None:
    lane.open(sizes("D4as_v5", "E4s_v3"))
    family_quota(lane, lambda family: 60 if family == "standardDASv5Family" else 200)
    lane.scale(30)
    lane.await_running(30, 900)
    lane.say(f"learned {lane.learned('quotas')}")
    lane.expect(len(lane.created()) == 30, f"{len(lane.created())} VMs were made for 30")


@scenario(alone=True)
def one_family(lane: Lane) -> None:
    """init's pool, on a subscription that has quota only for the family of the template's
    own size.
    """
    lane.open()
    lane.weather.nic_reservation = 180
    family_quota(lane, lambda family: 100 if family == "standardDSv3Family" else 0)
    lane.scale(20)
    lane.await_running(20, 1200)
    lane.say(f"{len(lane.learned('quotas'))} quotas were learned")


@scenario(alone=True)
def cluster_deleted(lane: Lane) -> None:
    lane.open(one_of("karpenter.azure.com/sku-cpu", "4"))
    lane.scale(2)
    lane.await_running(2)
    lane.scale(3)
    until("a third VM", lambda: len(lane.vms()) == 3)
    lane.began = lane.now()
    lane.api.delete("Cluster", CLUSTER)
    until("the Cluster to go", lambda: lane.api.get("Cluster", CLUSTER) is None, 400)
    lane.say(f"the Cluster went after {lane.now() - lane.began:.0f} s")
    lane.hold(30)
    left = [it for it in lane.leftovers() if not it.startswith(("Node/", "NodeClaim/"))]
    lane.say(f"in the workload cluster, which would have gone too: {lane.leftovers()}")
    lane.expect(
        not left and len(lane.created()) == 3, f"left behind: {left}, of {len(lane.created())} VMs"
    )
    lane.is_closed = True
