"""When the front-end moves experts, and when it leaves them alone."""

import asyncio

import numpy as np
import pytest

from moe_cluster import ServiceConfig
from moe_cluster.balancing.demand import Window
from moe_cluster.balancing.load import LoadCounter
from moe_cluster.balancing.rebalancer import RebalancePolicy, Rebalancer
from moe_cluster.calls import Description, LayerInfo
from moe_cluster.errors import CheckpointError, ConfigError
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.planning.slots import default_placement, slot_of_expert
from moe_cluster.spec import MeshShape
from moe_cluster.wire.codec import to_dict
from moe_cluster.wire.steps import Step
from tests.balancing.hosts import MemoryModel, run_step, start_runtime
from tests.layers import layer_spec, random_tokens

INFOS = tuple(LayerInfo.of(layer, layer_spec(num_experts=4)) for layer in (0, 1))
LOW, EVEN = [1900, 1900, 100, 100], [1900, 100, 1900, 100]


class Hosts:
    def __init__(self):
        self.placements, self.placed, self.fault = {}, [], None
        self.gate = asyncio.Event()
        self.gate.set()

    async def place(self, layer, placement):
        self.placed.append(layer)
        await self.gate.wait()
        if self.fault:
            raise self.fault
        self.placements[layer] = placement


class Front:
    """Two layers of four experts, on two devices."""

    def __init__(self, replicas=1, policy=RebalancePolicy(window_tokens=200)):
        self.layout = ServiceLayout(MeshShape(expert=2), (16,), 2, dict.fromkeys((0, 1), default_placement(4, 2)))
        self.load, self.replicas = LoadCounter(self.layout), [Hosts() for _ in range(replicas)]
        model = Description("tiny", "mixtral", INFOS, (16,))
        self.rebalancer = Rebalancer(model, self.layout, self.load, self.replicas, policy)

    def serve(self, counts, layer=0):
        placement = self.replicas[0].placements.get(layer, self.layout.placements[layer])
        self.load.add(layer, np.array(counts)[placement][None], np.zeros(0, int), placement)

    def device_load(self):
        return self.load.status()[0].device_load


def test_a_real_steps_load_and_sample_are_by_the_models_own_ids():
    placement = np.array([2, 3, 0, 1, -1, 0])
    runtime = start_runtime(MemoryModel.of(4), "attn_dp=2", placements={0: placement})
    load = LoadCounter(runtime.sharding.service_layout())
    load.windows[0] = Window(INFOS[0], 1000)
    ids = np.array([[0, 1]] * 5 + [[0, 3]] * 5 + [[2, -1]], np.int32)
    arrays = [random_tokens(len(ids), runtime.sharding.plan.spec), ids, np.ones(ids.shape, np.float32)]

    load.add(0, *run_step(runtime, Step(0, "topk", 16), arrays)[1:], placement)

    demand, status = load.windows[0].demand(), load.status()[0]
    assert demand.counts.tolist() == status.expert_load == [10, 5, 1, 5]
    assert demand.routes.tolist() == ids.tolist()
    assert sorted(status.device_load) == [10, 11]


def test_the_window_halves_with_each_half_life_of_tokens():
    window, none = Window(INFOS[0], half_life_tokens=50), np.zeros(0)
    window.add(np.array([80, 0, 0, 0]), none)
    for _ in range(4):
        window.add(np.array([0, 25, 25, 0]), none)
    assert window.demand().counts[0] == pytest.approx(20)


def test_a_dry_run_changes_nothing_and_the_real_one_makes_its_moves_on_every_replica():
    async def scenario():
        front = Front(replicas=2)
        front.serve(LOW)
        dry = to_dict(await front.rebalancer.rebalance(dry_run=True))
        assert (front.replicas[0].placed, front.device_load()) == ([], [3800, 200])
        plan, idle = dry["layers"]
        assert (plan["imbalance_before"], plan["imbalance_after"], len(plan["moves"])) == (1.9, 1, 2)
        assert (idle["pairs"], idle["moves"]) == (0, [])

        assert to_dict(await front.rebalancer.rebalance(dry_run=False))["layers"] == dry["layers"]
        front.serve(LOW)
        assert front.device_load() == [2000, 2000]
        await front.rebalancer.rebalance(dry_run=False)
        for replica in front.replicas:
            assert (replica.placed, replica.placements[0].tolist()) == ([0], plan["placement"])

    asyncio.run(scenario())


def test_a_replica_that_failed_to_move_catches_up_next_time():
    async def scenario():
        front = Front(replicas=2)
        first, second = front.replicas
        front.serve(LOW)
        second.fault = CheckpointError("the bucket has gone")
        with pytest.raises(CheckpointError, match="bucket"):
            await front.rebalancer.rebalance(dry_run=False)
        second.fault = None
        await front.rebalancer.rebalance(dry_run=False)
        assert first.placed == [0]
        assert second.placements[0].tolist() == first.placements[0].tolist()

    asyncio.run(scenario())


def test_when_its_caller_leaves_it_finishes_the_layer_and_stops():
    async def scenario():
        front = Front()
        (hosts,) = front.replicas
        front.serve(LOW, 0), front.serve(LOW, 1), hosts.gate.clear()
        call = asyncio.create_task(front.rebalancer.rebalance(dry_run=False))
        while not hosts.placed:
            await asyncio.sleep(0.001)
        call.cancel()
        asyncio.get_running_loop().call_later(0.05, hosts.gate.set)
        reply = to_dict(await front.rebalancer.rebalance(dry_run=True))
        assert [len(plan["moves"]) for plan in reply["layers"]] == [0, 2]
        assert (call.cancelled(), hosts.placed) == (True, [0])

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("traffic", "moves"),
    [
        ([LOW] * 8, 1),
        ([LOW, EVEN] * 6, 0),
        ([LOW, [1000] * 4] * 6, 0),
        ([[1100, 1100, 900, 900]] * 8, 0),
        ([[19, 19, 1, 1]] * 8, 0),
        ([[4000, 0, 0, 0]] * 8, 0),
    ],
    ids=["steady", "alternating", "bursts", "below the threshold", "too few tokens", "beyond help"],
)
def test_by_itself_it_moves_experts_only_for_a_lasting_imbalance(traffic, moves):
    async def scenario():
        front = Front()
        for counts in traffic:
            front.serve(counts)
            await front.rebalancer.look_at(0, threshold=1.2)
        assert len(front.replicas[0].placed) == moves

    asyncio.run(scenario())


def test_the_watch_outlives_a_fault_and_follows_a_lasting_change(caplog):
    async def scenario():
        front = Front(policy=RebalancePolicy(1.2, interval=0.001, window_tokens=200))
        (hosts,), watch = front.replicas, asyncio.create_task(front.rebalancer.watch())

        async def serve_until_placed(counts, times):
            while len(hosts.placed) < times:
                front.serve(counts)
                await asyncio.sleep(0.001)

        hosts.fault = CheckpointError("the bucket has gone")
        await serve_until_placed(LOW, 1)
        hosts.fault = None
        await serve_until_placed(LOW, 2)
        together = slot_of_expert(hosts.placements[0], 4) < 2
        await serve_until_placed(100 + 1800 * together, 3)
        watch.cancel()

    asyncio.run(asyncio.wait_for(scenario(), 60))
    assert "the bucket has gone" in caplog.text


@pytest.mark.parametrize("setting", ["spare_slots", "rebalance_above"])
def test_deterministic_excludes_it(setting):
    with pytest.raises(ConfigError, match=f"--deterministic excludes --{setting.replace('_', '-')}"):
        ServiceConfig("model", deterministic=True, **{setting: 2})
