"""Copies in the layer, and moving experts under a running runtime."""

from contextlib import contextmanager
from dataclasses import replace

import jax
import numpy as np
import pytest

from moe_cluster.errors import CheckpointError, ConfigError, InternalError
from moe_cluster.formats import MXFP4, WeightFormat
from moe_cluster.layer import Choices, shard_weights
from moe_cluster.layer.copies import spread
from moe_cluster.planning.shares import device_load
from moe_cluster.planning.slots import default_placement, slot_of_expert
from moe_cluster.wire.steps import Step
from tests import reference
from tests.balancing.hosts import MemoryModel, run_step, start_runtime
from tests.layers import FORMATS, PALLAS_PATHS, PATHS, layer_spec, plan_on, random_layer, random_tokens

STEP, TOKENS = Step(0, "router", 16), 13
EXHAUSTIVE = [pytest.mark.slow, pytest.mark.exhaustive]


@contextmanager
def no_compiles():
    seen = []

    def listen(event, duration, **_):
        seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not [event for event in seen if "compile" in event]


def check_answer(runtime, version):
    model, x = runtime.model, random_tokens(TOKENS, runtime.sharding.plan.spec)
    y, pairs, _ = run_step(runtime, STEP._replace(version=version), [x])
    assert reference.row_error(y, reference.layer(x, model.layers[0], model.first_spec)) < 1e-4
    return pairs.sum(axis=0)


@pytest.mark.parametrize(
    ("mesh", "path", "format"),
    [
        ("attn_dp=2", PATHS["gmm_ep-all_to_all"], WeightFormat("int8")),
        ("data=2,expert=2,model=2", PATHS["gmm_ep-gather"], MXFP4),
        ("expert=2", Choices("gmm_ep", "all_to_all", "xla"), WeightFormat("fp8", 128)),
        pytest.param("attn_dp=2", PALLAS_PATHS["fused_ep"], WeightFormat("fp8"), marks=pytest.mark.slow),
        *(
            pytest.param("attn_dp=2", path, format, marks=EXHAUSTIVE)
            for path in (PATHS["gmm_ep-gather"], PALLAS_PATHS["gmm_ep-pallas"])
            for format in FORMATS
        ),
    ],
    ids=lambda value: f"{value.backend}-{value.kernel}" if isinstance(value, Choices) else str(value),
)
def test_weights_scales_biases_and_the_map_move_together_without_a_compile(mesh, path, format):
    runtime = start_runtime(MemoryModel.of(4, format), mesh, path, {0: np.array([0, 1, 3, 2, 3, 0])})
    assert check_answer(runtime, 0).all()  # the loader filled the copies' slots, and tokens reach them
    with no_compiles():
        runtime.prepare(0, np.array([2, 3, -1, 1, 0, 3]), 1)
        assert check_answer(runtime, 1)[2] == 0


def test_gmm_tp_has_no_use_for_spare_slots_and_its_experts_still_move():
    runtime = start_runtime(MemoryModel.of(4), "attn_dp=2", PATHS["gmm_tp"])
    before = check_answer(runtime, 0)
    runtime.prepare(0, np.array([2, 3, 0, 1]), 1)
    assert check_answer(runtime, 1).tolist() == before[[2, 3, 0, 1]].tolist()


def test_a_layer_changes_only_when_a_step_names_its_version_and_a_fault_changes_nothing(monkeypatch):
    runtime = start_runtime(MemoryModel.of(4, layers=(0, 1)), "attn_dp=2")
    first, second = np.array([0, 1, -1, 2, 3, 0]), np.array([3, 2, 1, -1, 0, 1])

    def buffers():
        return [
            shard.data.unsafe_buffer_pointer()
            for shard in runtime.weights.layers[0].weights.experts.up.values.addressable_shards
        ]

    before = buffers()
    runtime.model.reads.clear()
    runtime.prepare(0, first, 1)
    assert check_answer(runtime, 0)[5] == 0
    runtime.run(Step(1, "router", 16, version=1), {})
    assert check_answer(runtime, 1)[5] > 0
    assert runtime.model.reads == []  # this host holds every expert
    assert [old == new for old, new in zip(before, buffers(), strict=True)] == [True, False]

    def fail(*_):
        raise CheckpointError("the disk has gone")

    runtime.prepare(0, second, 2)
    with monkeypatch.context() as patch, pytest.raises(CheckpointError):
        patch.setattr(jax, "device_put", fail)
        runtime.prepare(0, second, 3)
    for version in (2, 3):
        with pytest.raises(InternalError, match=f"version {version}, which this host has not prepared"):
            check_answer(runtime, version)
    check_answer(runtime, 1)
    assert runtime.weights.layers[0].placement.tolist() == first.tolist()


@pytest.mark.parametrize(
    ("spare_slots", "placement", "cause"),
    [
        (1, [0, 1, -1, 0, 1, -1], "each of the 3 experts"),
        (1, [0, 1, 2, 3, -1, -1], "each of the 3 experts"),
        (1, [0, 1, 2, -2, -1, -1], "each of the 3 experts"),
        (1, [0, 0, 1, 2, -1, -1], "device 0 would hold an expert twice"),
        (1, [0, 1, 2, -1], "6 slots"),
        (0, [0, 1, 2, 0], "without spare slots"),
        (0, [0, 1, 2, 0.5], "whole numbers"),
        (-1, [0, 1], "spare_slots must be"),
    ],
)
def test_a_bad_placement_is_refused(spare_slots, placement, cause):
    plan = plan_on("attn_dp=2", layer_spec(num_experts=3))
    with pytest.raises(ConfigError, match=cause):
        shard_weights(random_layer(plan.spec), replace(plan, spare_slots=spare_slots), np.array(placement))


def choose(ids, placement, shard):
    return jax.jit(spread)(ids, placement, slot_of_expert(placement.ravel(), placement.max() + 1), shard)


@pytest.mark.parametrize("copies", [0, 1, 3, 8])
def test_among_many_experts_a_step_evens_out_as_the_planner_expects_and_in_little_memory(copies):
    rng, placement = np.random.default_rng(copies), default_placement(2560, 4, spare_slots=2).reshape(4, -1)
    hot = [700, 700, 1300, 0, 0, 1, 700, 0]  # none on its own device
    for place, expert in enumerate(hot[:copies]):
        placement[[0, 2, 0, 1, 2, 1, 3, 3][place], -1 - [0, 0, 1, 0, 1, 1, 0, 1][place]] = expert
    ids = np.stack([rng.choice([-1, *hot], 900), rng.integers(1400, 2560, 900)], axis=1)

    slots = np.asarray(choose(ids, placement, 0))

    assert np.array_equal(np.where(slots < 0, -1, placement.ravel()[slots]), ids)
    expected = device_load(placement, np.bincount(ids[ids >= 0], minlength=2560))
    np.testing.assert_allclose(np.bincount(slots[slots >= 0] // placement.shape[1]), expected, atol=3)
    program = jax.make_jaxpr(spread)(ids, placement, np.zeros(2560, np.int32), 0)
    assert max(value.aval.size for step in program.eqns for value in step.outvars) < 2560 * 16


def test_a_hot_experts_tokens_go_where_there_is_room_in_this_step():
    placement = np.array([[0, 1, -1], [2, 0, 3]])
    for other, wanted in ((1, [10, 20, 0, 0, 30, 0]), (2, [30, 0, 0, 20, 10, 0])):
        ids = np.array([[0, other]] * 20 + [[-1, 0]] * 20)
        slots = np.asarray(choose(ids, placement, 0))
        assert np.array_equal(np.where(slots < 0, -1, placement.reshape(-1)[slots]), ids)
        assert np.bincount(slots[slots >= 0], minlength=6).tolist() == wanted
    lone = np.array([[0, -1]] + [[-1, -1]] * 39)
    assert 7 <= sum(int(choose(lone, placement, shard)[0, 0]) == 0 for shard in range(16)) <= 9
