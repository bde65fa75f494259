"""Any bytes are either a clean call or a named refusal. Each test has a short form, and an exhaustive one."""

import math
import random
import tracemalloc

import grpc
import ml_dtypes
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_cluster
from moe_cluster.calls import Inputs, check_call
from moe_cluster.wire import messages
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.messages import read_message, write_message
from tests.serving.conftest import ONCE, SPEC, rows

INFO = moe_cluster.LayerInfo.of(1, SPEC)
lengths = pytest.mark.parametrize("scale", [1, pytest.param(100, marks=[pytest.mark.slow, pytest.mark.exhaustive])])


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 8, 16, -1, 2**31, 2**62]), max_size=4))
    size = abs(int(np.prod(shape, dtype=object))) * draw(st.sampled_from([2, 4, 8])) % 2000
    return pb.Tensor(dtype=draw(st.integers(0, 7)), shape=shape, data=draw(st.binary(min_size=size, max_size=size)))


@st.composite
def valid_inputs(draw):
    leading = draw(st.lists(st.integers(0, 3), max_size=2))
    floats = st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16])
    rng = np.random.default_rng(draw(st.integers(0, 99)))

    def normal(width):
        return rng.normal(size=(*leading, width)).astype(draw(floats))

    ids = rng.integers(-1, SPEC.num_experts, (*leading, SPEC.routing.top_k)).astype(draw(st.sampled_from("iq")))
    routings = [
        {},
        {"router_logits": normal(SPEC.num_experts)},
        {"topk_ids": ids, "topk_weights": normal(ids.shape[-1])},
    ]
    return {"x": normal(SPEC.hidden), **draw(st.sampled_from(routings))}


@st.composite
def near_misses(draw):
    """A valid request with one thing changed. Tensors that are drawn freely hardly ever pass the first check."""
    request = pb.ForwardRequest.FromString(write_message(pb.ForwardRequest(), draw(valid_inputs())))
    name, other = draw(st.sampled_from(Inputs._fields)), draw(tensors())
    tensor, change = getattr(request, name), draw(st.sampled_from(["all", "dtype", "shape", "data", "drop", "flatten"]))
    if change == "all":
        tensor.CopyFrom(other)
    elif change == "dtype":
        tensor.dtype = other.dtype
    elif change == "shape":
        tensor.shape[:] = other.shape
    elif change == "data":
        tensor.data = draw(st.binary(min_size=len(tensor.data), max_size=len(tensor.data)))
    elif change == "drop":
        request.ClearField(name)
    else:
        tensor.shape[:] = [math.prod(tensor.shape[:-1]), *tensor.shape[-1:]]
    return request


def is_clean(data):
    try:
        call = check_call(INFO, read_message(pb.ForwardRequest, data).inputs())
    except moe_cluster.InvalidArgumentError as error:
        assert str(error).startswith((*Inputs._fields, "message"))
        return False
    assert all(len(array) == call.tokens for array in call.arrays)
    return True


def damaged(count, seed, most_tokens):
    """Requests, small and large, with bytes changed, cut or added round their headers."""
    rng, wholes = random.Random(seed), []
    for tokens in (0, 2, most_tokens):
        x, ids = rows(tokens), np.zeros((tokens, 3), np.int64)
        for routing in ({}, {"router_logits": x[:, :8]}, {"topk_ids": ids, "topk_weights": x[:, :3]}):
            wholes.append(write_message(pb.ForwardRequest(id=5, layer=1, timeout_seconds=60), {"x": x, **routing}))
    wholes += [pb.ForwardRequest.FromString(whole).SerializeToString() for whole in wholes]
    for _ in range(count):
        data = bytearray(rng.choice(wholes))
        for _ in range(rng.randrange(1, 4)):
            at = rng.choice([rng.randrange(48), len(data) - rng.randrange(16), rng.randrange(len(data) + 1)])
            size = rng.choice([0, 1, 1, 1, 9])
            data[at : at + rng.choice([size, size, size, 0, 2])] = rng.randbytes(size)
        yield bytes(data)


@lengths
def test_a_valid_request_becomes_a_call_with_its_values(scale):
    @settings(max_examples=150 * scale)
    @given(valid_inputs())
    def check(inputs):
        call = check_call(INFO, read_message(pb.ForwardRequest, write_message(pb.ForwardRequest(), inputs)).inputs())
        assert call.tokens == math.prod(inputs["x"].shape[:-1])
        for got, sent in zip(call.arrays, inputs.values(), strict=True):
            np.testing.assert_array_equal(got.astype(np.float64), sent.astype(np.float64).reshape(got.shape))

    check()


@lengths
def test_any_tensors_are_either_a_clean_call_or_invalid(scale):
    outcomes = []
    free = st.fixed_dictionaries({"x": tensors()}, optional=dict.fromkeys(Inputs._fields[1:], tensors()))

    @settings(max_examples=300 * scale)
    @given(near_misses(), free)
    def check(near_miss, fields):
        outcomes.append(is_clean(near_miss.SerializeToString()))
        is_clean(pb.ForwardRequest(**fields).SerializeToString())

    check()
    assert 0.1 < np.mean(outcomes) < 0.9


@lengths
def test_damaged_requests_are_read_as_protobuf_reads_them_or_refused(scale):
    clean = 0
    for data in damaged(5000 * scale, seed=scale, most_tokens=4200):
        if is_clean(data):
            clean += 1
            try:
                whole = pb.ForwardRequest.FromString(data)
            except DecodeError:
                pytest.fail("accepted what protobuf refuses")
            ours = read_message(pb.ForwardRequest, data)
            assert (ours.message.id, ours.message.layer) == (whole.id, whole.layer)
            assert ours.tensor("x").tobytes() == whole.x.data
    assert 0.05 < clean / (5000 * scale) < 0.95


@ONCE
@lengths
def test_a_server_answers_or_refuses_damaged_requests_and_keeps_nothing(front, scale):
    codes = set()
    with grpc.insecure_channel(front.address) as channel:
        forward = channel.unary_unary("/moe_cluster.v1.MoeCluster/Forward")
        for data in damaged(300 * scale, seed=-scale, most_tokens=600):
            try:
                codes.add(forward(data, timeout=20) and "OK")
            except grpc.RpcError as error:
                codes.add(error.code().name)
    assert codes - {"DEADLINE_EXCEEDED"} == {"OK", "INVALID_ARGUMENT"}  # a damaged timeout may be tiny
    np.testing.assert_array_equal(front.client.forward(1, rows(2)), rows(2) + 1)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("tokens", [0, 3, 5000, 20_000])
def test_our_frames_are_plain_protobuf(dtype, tokens):
    x = rows(tokens).astype(dtype)[:, ::2]
    ours = write_message(pb.ForwardReply(id=3), {"y": x})
    theirs = pb.ForwardReply.FromString(ours)
    assert (theirs.id, list(theirs.y.shape), theirs.y.data) == (3, [tokens, 8], x.tobytes())
    for data in (ours, theirs.SerializeToString()):
        np.testing.assert_array_equal(read_message(pb.ForwardReply, data).outcome().y, x)


def test_nothing_is_allocated_for_a_large_tensor_or_an_endless_shape():
    large = write_message(pb.ForwardRequest(), {"x": rows(100_000)})
    shape = messages._head(pb.Tensor.SHAPE_FIELD_NUMBER, 6_000_000) + bytes(6_000_000)
    endless = messages._head(pb.ForwardRequest.X_FIELD_NUMBER, len(shape)) + shape
    tracemalloc.start()
    try:
        assert read_message(pb.ForwardRequest, large).inputs().x.shape == (100_000, 16)
        with pytest.raises(moe_cluster.InvalidArgumentError, match="besides its tensors' data"):
            read_message(pb.ForwardRequest, endless)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
