from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec

from moe_cluster.kernels.contract import Routes
from moe_cluster.layer.all_to_all import buffers_for, count_rounds, make_schedule
from moe_cluster.layer.ragged import emulated_ragged_all_to_all
from moe_cluster.planning.traffic import all_to_all_buffers, devices_per_token
from moe_cluster.spec import Routing
from tests.layers import DTYPES, PATHS, layer_spec, plan_on

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")


def exchange(*arrays):
    """Each array's first axis is the device."""
    mesh = Mesh(np.array(jax.devices()[: len(arrays[0])]), ("d",))

    def on_device(*blocks):
        return emulated_ragged_all_to_all(*(block[0] for block in blocks), axis_name=("d",))[None]

    by_device = PartitionSpec("d")
    return np.asarray(jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=by_device, out_specs=by_device))(*arrays))


def test_the_stand_in_gives_the_result_in_jaxs_documentation():
    operand, sizes = np.array([[1, 2, 2], [3, 4, 0]]), np.array([[1, 2], [1, 1]])
    result = exchange(
        operand, np.zeros((2, 4), int), np.array([[0, 1], [0, 1]]), sizes, np.array([[0, 0], [1, 2]]), sizes.T
    )
    assert result.tolist() == [[1, 3, 0, 0], [2, 2, 4, 0]]


@settings(max_examples=6)
@given(seed=st.integers(0, 1000), slices=st.integers(1, 2), dtype=st.sampled_from(list(DTYPES.values())))
def test_the_stand_in_writes_what_was_sent_and_leaves_every_other_row(seed, slices, dtype):
    rng, devices = np.random.default_rng(seed), 4
    operand = rng.normal(size=(devices, 9, 2, 3)).astype(dtype)
    expected = np.full((devices, 40, 2, 3), np.nan, dtype)
    output = expected.copy()
    sizes, starts = rng.integers(0, 5, (2, devices, devices, slices))
    # Each slice has five rows of its receiver to itself, in no particular order.
    offsets = 5 * np.stack([rng.permutation(devices * slices).reshape(devices, slices) for _ in range(devices)], axis=1)
    for at in np.ndindex(sizes.shape):
        source, target, _ = at
        expected[target, offsets[at] : offsets[at] + sizes[at]] = operand[source, starts[at] : starts[at] + sizes[at]]

    tables = (table.reshape(devices, -1) for table in (starts, sizes, offsets, sizes.transpose(1, 0, 2)))
    np.testing.assert_array_equal(exchange(operand, output, *tables).astype(np.float32), expected.astype(np.float32))


def count_rows(plan, ids):
    by_token = plan.token_sharding.spec
    on_mesh = partial(jax.shard_map, mesh=plan.mesh, in_specs=(by_token,), out_specs=PartitionSpec(), check_vma=False)
    routes = Routes(ids.astype(np.int32), np.ones(ids.shape, np.float32))
    return np.asarray(jax.jit(on_mesh(lambda routes: make_schedule(routes, plan).counts))(routes))


def test_a_token_goes_once_to_each_device_that_it_needs():
    plan = plan_on("attn_dp=2", layer_spec(routing=Routing(4)), PATHS["gmm_ep-all_to_all"])
    ids = np.array([[0, 1, 2, 3], [0, 1, 6, 7], [4, 5, 6, -1], [-1, -1, -1, -1]])
    assert count_rows(plan, ids).tolist() == [[2, 1], [0, 1]]


def test_balanced_routing_takes_one_round_and_skew_takes_more():
    plan = plan_on("attn_dp=4", layer_spec(num_experts=32), PATHS["gmm_ep-all_to_all"])
    uniform = np.random.default_rng(0).random((2048, 32)).argsort(axis=1)[:, :2]
    counts, buffers = count_rows(plan, uniform), buffers_for(512, plan)

    assert counts.sum() / 2048 == pytest.approx(devices_per_token(32, 2, 4), rel=0.02)
    assert count_rounds(counts, buffers) == 1
    assert count_rounds(count_rows(plan, uniform % 8), buffers) == 2


@pytest.mark.parametrize("devices", [16, 64, 256])
def test_buffers_stay_near_the_balanced_load(devices):
    buffers, balanced = all_to_all_buffers(512, 256, 8, devices), 512 * devices_per_token(256, 8, devices)
    assert balanced <= buffers.send <= buffers.receive < 1.25 * balanced
