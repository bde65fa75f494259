"""What a step does with its rows besides the layer: gathering, casts, and flags for bad values."""

import functools

import jax
import numpy as np
import pytest

import moe_cluster
from moe_cluster.arrays import FLOATS, FP8
from moe_cluster.layer import Choices, make_mesh, make_plan
from moe_cluster.layer.entry import from_first_copy
from moe_cluster.runtime.packing import Packing
from moe_cluster.spec import MeshShape
from moe_cluster.transport.buffers import BufferPool
from moe_cluster.wire.rows import ROW_DTYPES, cast
from moe_cluster.wire.steps import Step
from tests import reference
from tests.checkpoints import write_tiny
from tests.layers import layer_spec

X = np.random.default_rng(0).normal(size=(13, 64)).astype(np.float32)
IDS, WEIGHTS = np.tile(np.int32([0, 5, -1]), (13, 1)), np.full((13, 3), 0.5, np.float32)


@pytest.fixture(scope="module", params=["attn_dp=1", "attn_dp=2,model=2"])
def experts(request, tmp_path_factory):
    write_tiny("deepseek_v3", folder := tmp_path_factory.mktemp("model"))
    # A named exchange keeps several devices on XLA's path.
    return moe_cluster.load(
        folder, [1], mesh=request.param, exchange="all_to_all", dtype="bfloat16", max_batch_tokens=16
    )


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize("dtype", ROW_DTYPES, ids=str)
def test_a_step_casts_rows_as_numpy_does(experts, dtype):
    x = cast(X[:7] * np.logspace(-2, 1, 7, dtype=np.float32)[:, None], dtype)
    pieces = [[x[:3]], [x[3:4]], [x[4:]]]
    own = experts.runtime.run(Step(1, "router", 16), {0: [[cast(x, FLOATS["bfloat16"])]]})[0].y
    y = experts.runtime.run(Step(1, "router", 16, dtype=dtype), {0: pieces})[0].y
    assert y.dtype == dtype
    assert y.tobytes() == cast(own, dtype).tobytes()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_fp8_hides_no_bad_value(experts, value):
    x = cast(changed(X[:7], (4, 9), value), FP8)
    assert experts.runtime.run(Step(1, "router", 16, dtype=FP8), {0: [[x]]})[0].bad_rows == [4]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": changed(X, (9, 3), np.nan)}, "x: expected finite values, got nan"),
        ({"x": changed(X, (9, 3), 3.4e38)}, r"x: expected values that bfloat16 can hold, got 3\.\d+e\+38"),
        ({"router_logits": changed(X[:, :8], (9, 3), -np.inf)}, "router_logits: expected finite values, got -inf"),
        ({"topk_ids": changed(IDS, (9, 1), 8), "topk_weights": WEIGHTS}, "topk_ids: .* got 8"),
        ({"topk_ids": changed(IDS, (9, 1), -2), "topk_weights": WEIGHTS}, "topk_ids: .* got -2"),
        ({"topk_ids": IDS, "topk_weights": changed(WEIGHTS, (9, 1), np.nan)}, "topk_weights: .* got nan"),
        ({"x": changed(X, (9, 3), np.inf), "topk_ids": IDS, "topk_weights": WEIGHTS}, "x: .* got inf"),
    ],
)
def test_a_bad_value_is_named_with_its_token_and_leaves_nothing_behind(experts, changes, message):
    before = experts.forward(1, X[:9])
    with pytest.raises(moe_cluster.InvalidArgumentError, match=f"{message} for token 9$"):
        experts.forward(1, **{"x": X} | changes)
    np.testing.assert_array_equal(experts.forward(1, X[:9]), before)


def test_what_an_id_of_minus_one_skips_may_hold_anything(experts):
    forward = functools.partial(experts.forward, 1, topk_ids=changed(IDS, 4, -1))
    y = forward(changed(X, 4, np.nan), topk_weights=changed(changed(WEIGHTS, 4, np.inf), (7, 2), np.nan))
    assert not y[4].any()
    np.testing.assert_array_equal(y, forward(X, topk_weights=WEIGHTS))


@pytest.mark.parametrize("dtype", ROW_DTYPES, ids=str)
@pytest.mark.parametrize(("words", "hidden"), [(1, 64), (33, 64), (50, 7)])
def test_a_table_keeps_every_bit_beside_rows_of_any_dtype(dtype, words, hidden):
    packing = Packing(words, 13, hidden, dtype)
    table = np.random.default_rng(0).integers(-(2**31), 2**31, words, np.int32)
    table[0] = np.uint32(0x7FC1_FF81).view(np.int32)  # Both halves are NaNs with payloads, as floats.
    packed = np.asarray(jax.jit(packing.pack)(table, X[:, :hidden]))
    assert packed.tobytes()[: 4 * words] == table.tobytes()
    assert packed[packing.table_rows :].tobytes() == cast(X[:, :hidden], dtype).tobytes()
    np.testing.assert_array_equal(jax.jit(packing.unpack)(packed)[0], table)


@pytest.mark.parametrize("byte", [0x01, 0x7F, 0xFF])
@pytest.mark.parametrize("source", ["router", "logits", "topk"])
def test_padding_may_hold_anything(experts, monkeypatch, source, byte):
    routing = {"router": [], "logits": [X[:, :8].copy()], "topk": [IDS, WEIGHTS]}[source]
    shards = {0: [[array[:5] for array in (cast(X, FLOATS["bfloat16"]), *routing)]]}
    runner, results = experts.runtime.runners[1][-1], []
    for filler in (0, byte):
        monkeypatch.setattr(BufferPool, "take", lambda _, size, b=filler: np.full(size, b, np.uint8).data)
        results.append(runner.start(Step(1, source, 16), shards)()[0])
    np.testing.assert_equal(tuple(results[1]), tuple(results[0]))
    assert not np.shares_memory(results[0].pairs, results[0].y.base)  # The tally keeps it for long.


def test_one_native_call_answers_every_shard_of_a_lone_host_as_xla_does(tmp_path):
    write_tiny("olmoe", tmp_path)
    whole, xla = moe_cluster.load(tmp_path, [0], mesh="attn_dp=4", max_batch_tokens=32).runtime.runners[0]
    x = changed(X, (9, 3), np.nan)
    shards = {0: [[x[:2]], [x[2:7]]], 1: [[x[7:12]]], 2: [], 3: [[x[12:]]]}
    ours, theirs = (runner.start(Step(0, "router", 32), shards)() for runner in (whole, xla))
    assert {shard: list(result.bad_rows) for shard, result in ours.items()} == {0: [], 1: [2], 3: []}
    for shard, good in {0: range(7), 1: [0, 1, 3, 4], 3: [0]}.items():
        assert reference.row_error(ours[shard].y[good], theirs[shard].y[good]) < 1e-5
    ours, theirs = (runner.start(Step(0, "router", 32), {1: [[X[:7]]], 2: [[X[7:]]]})() for runner in (whole, xla))
    np.testing.assert_array_equal(*(sum(one.pairs for one in results.values()) for results in (ours, theirs)))


def test_steps_in_flight_keep_their_own_rows(tmp_path):
    """They are large enough for reused buffers and for the helpers."""
    write_tiny("olmoe", tmp_path)
    experts = moe_cluster.load(tmp_path, [0], mesh="attn_dp=2", exchange="gather", max_batch_tokens=8192)
    xs = np.random.default_rng(0).normal(size=(6, 2, 4096, 64)).astype(np.float32)
    step = Step(0, "router", 8192)
    collects = [
        experts.runtime.start(step, {shard: [[x[shard, :99]], [x[shard, 99:]]] for shard in (0, 1)}) for x in xs
    ]
    for x, collect in zip(xs, collects, strict=True):
        y = np.stack([result.y for result in collect().values()])
        assert reference.row_error(y.reshape(-1, 64), experts.forward(0, x.reshape(-1, 64))) < 1e-6


def test_a_shard_is_handed_on_bit_for_bit_in_a_deterministic_plan():
    mesh = make_mesh(MeshShape(model=2), jax.devices()[:2])
    plan = make_plan(layer_spec(), mesh, Choices(kernel="xla", deterministic=True))
    bits = X.view(np.int32)
    np.testing.assert_array_equal(from_first_copy(bits, plan), bits)
