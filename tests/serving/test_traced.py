"""`Client.forward` inside compiled JAX programs. The hosts answer `x + layer`."""

import subprocess
import sys
import threading
from functools import partial
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from moe_cluster import GradientError, InvalidArgumentError, UnavailableError, own_errors
from tests.service import free_ports
from tests.serving.conftest import ONCE, rows

pytestmark = [ONCE, pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")]


def mesh_of(kind=AxisType.Auto):
    return Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"), axis_types=(kind, kind))


def on(mesh, array, *axes):
    return jax.device_put(array, NamedSharding(mesh, P(*axes)))


@pytest.fixture
def sent(front, monkeypatch):
    """The arguments of the calls that callbacks have made."""
    calls, forward = [], front.client.forward

    def record(layer, x, **options):
        if isinstance(x, np.ndarray) and isinstance(layer, int):
            calls.append({"layer": layer, "x": x, **options})
        return forward(layer, x, **options)

    monkeypatch.setattr(front.client, "forward", record)
    return calls


def assert_each_row_went_once(sent, x):
    went = np.concatenate([call["x"] for call in sent])
    assert sorted(map(bytes, went)) == sorted(map(bytes, x.reshape(-1, x.shape[-1])))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_the_service_gets_what_a_plain_call_would_send(front, sent, dtype):
    x, rng = rows(6).reshape(2, 3, -1).astype(dtype), np.random.default_rng(0)
    chosen = {"topk_ids": rng.integers(-1, 8, (2, 3, 3), np.int8), "topk_weights": rng.random((6, 3)).astype(dtype)}
    for routing in ({}, {"router_logits": rng.random((2, 3, 8), np.float32)}, chosen):
        y = jax.jit(lambda x, routing: front.client.forward(3, x, **routing))(x, routing).block_until_ready()
        call = sent.pop()
        np.testing.assert_array_equal(y, front.client.forward(3, x, **routing), strict=True)
        for name, array in routing.items():
            np.testing.assert_array_equal(call[name], array.reshape(6, -1).astype(call[name].dtype))


def test_scan_and_vmap_with_a_traced_layer(front, sent):
    x, layers = rows(4), jnp.array([1, 3, 1])
    y, _ = jax.jit(lambda x: jax.lax.scan(lambda x, layer: (front.client.forward(layer, x), None), x, layers))(x)
    np.testing.assert_allclose(y, x + 5, atol=1e-5)
    sent.clear()
    each = jax.vmap(lambda layer: front.client.forward(layer, jnp.asarray(x)))(layers)
    np.testing.assert_allclose(each, x + np.array([1, 3, 1])[:, None, None], atol=1e-5)
    assert [(call["layer"], len(call["x"])) for call in sent] == [(1, 8), (3, 4)]
    assert jax.jit(lambda x: front.client.forward(1, x))(x[:0]).shape == (0, 16)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("shape", "axes", "calls"),
    [((8,), ("data",), 4), ((2,), ("data",), 2), ((1,), (), 1), ((7,), (), 4), ((3, 2), (None, "model"), None)],
    ids=str,
)
def test_under_jit_each_row_is_sent_once(front, sent, kind, shape, axes, calls):
    x, logits = rows(np.prod(shape)).reshape(*shape, -1), np.zeros((*shape, 8), np.float32)
    y = jax.jit(lambda x: front.client.forward(1, x, router_logits=logits))(on(mesh_of(kind), x, *axes))
    np.testing.assert_array_equal(y, x + 1)
    assert_each_row_went_once(sent, x)
    assert calls in (None, len(sent))


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (P("data"), {}),
        (P(), {}),
        (P(("data", "model")), {}),
        (P(("data", "model")), {"check_vma": False}),
        (P("data"), {"axis_names": {"data"}}),
        (P("data"), {"axis_names": {"data"}, "check_vma": False}),
    ],
    ids=str,
)
def test_under_shard_map_each_row_is_sent_once(front, sent, spec, options):
    def body(x):
        return jax.lax.scan(lambda x, layer: (front.client.forward(layer, x), None), x, jnp.array([3]))[0]

    x, mesh = rows(12), mesh_of()
    y = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, **options))(on(mesh, x, *spec))
    np.testing.assert_array_equal(y, x + 3)
    assert_each_row_went_once(sent, x)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_vmap_scan_and_plain_arrays_on_a_mesh(front, sent, kind):
    x, mesh, forward = rows(12).reshape(4, 3, -1), mesh_of(kind), partial(front.client.forward, 1)
    named = {"spmd_axis_name": "data"} if kind == AxisType.Auto else {}
    np.testing.assert_array_equal(jax.jit(jax.vmap(forward, **named))(on(mesh, x, "data")), x + 1)
    assert_each_row_went_once(sent, x)
    carry = jax.jit(lambda x: jax.lax.scan(lambda x, _: (forward(x), None), x, length=1)[0])
    np.testing.assert_array_equal(carry(on(mesh, x, None, None, "data")), x + 1)
    with jax.set_mesh(mesh), jax.enable_x64():
        np.testing.assert_array_equal(jax.jit(forward)(x), x + 1)


def test_wrong_shapes_and_gradients_are_refused_while_tracing(front):
    forward, x = front.client.forward, rows(2)
    for call, message in (
        (lambda x: forward(2, x), r"layer: expected one of \[1, 3\]"),
        (lambda x: forward(x[0, 0], x), "layer: expected a layer's number"),
        (lambda x: forward(x.argmax(), x[:, :5]), "x: expected a last dimension of 16"),
        (lambda x: forward(1, x, topk_ids=x[:, :3], topk_weights=x[:, :3]), "topk_ids: expected integers"),
        (lambda x: forward(1, x, topk_ids=np.full((2, 3), 2**32), topk_weights=x[:, :3]), "expected ids from 0"),
        (lambda x: forward(1, x, router_logits=x[:1, :8]), "expected leading dimensions"),
        (lambda x: front.client.submit(1, x), "only the `forward` of a `Client`"),
    ):
        with pytest.raises(InvalidArgumentError, match=message):
            jax.eval_shape(call, x)
    with pytest.raises(GradientError):
        jax.grad(lambda x: forward(1, x).sum())(x)


@pytest.mark.parametrize("devices", [1, 4])
def test_a_failure_on_one_device_ends_the_program_and_keeps_its_meaning(front, devices):
    client = front.connect(retries=False)
    step = jax.jit(lambda layer, x: client.forward(layer, client.forward(layer, x) - x.sum(0)).sum())

    def run(layer, x):
        with own_errors():
            return float(step(layer, x if devices == 1 else on(mesh_of(), x, "data")))

    x, spoiled = rows(8), rows(8)
    spoiled[6, 2] = np.nan
    right = run(1, x)
    with pytest.raises(InvalidArgumentError, match=r"^x: expected finite"):
        run(1, spoiled)
    with pytest.raises(InvalidArgumentError, match=r"^layer: expected one of"):
        run(2, x)
    assert run(1, x) == right
    front.stop()
    with pytest.raises(UnavailableError):
        run(1, x)


def test_large_calls_from_many_threads_and_devices(front):
    x, wrong = rows(4096), []
    step = jax.jit(lambda x: front.client.forward(3, front.client.forward(1, x)))

    def work(given):
        wrong.extend(not np.allclose(step(given), x + 4, atol=1e-5) for _ in range(3))

    threads = [threading.Thread(target=work, args=[one]) for one in (x, x, on(mesh_of(), x, "data"))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 9


@pytest.mark.parametrize("devices", [1, 4])
def test_a_call_lowers_for_a_tpu_as_one_transfer_each_way(front, devices, monkeypatch):
    # The TPU's client is asked only to wrap the Python function, which is no part of the program's text.
    monkeypatch.setattr("jax._src.interpreters.mlir.ModuleContext.get_backend", lambda *_, **__: Mock(platform="tpu"))

    def step(layer, x, ids, weights):
        return front.client.forward(layer, x, topk_ids=ids, topk_weights=weights)

    arrays = [rows(8), np.zeros((8, 3), np.int32), np.ones((8, 3), np.float32)]
    arrays = arrays if devices == 1 else [on(mesh_of(), array, "data") for array in arrays]
    text = jax.jit(step).trace(1, *arrays).lower(lowering_platforms=("tpu",)).as_text()
    transfers = 1 if devices == 1 else 2  # The second is made only to raise.
    assert text.count("stablehlo.send") == text.count("stablehlo.recv") == transfers


ENGINE = """
import sys
import jax, numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
import moe_cluster

address, port, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(f"127.0.0.1:{port}", 2, rank, [0, 1], cluster_detection_method="deactivate",
                           coordinator_bind_address=f"127.0.0.1:{port}")
client, sent = moe_cluster.Client(address), []
forward = client.forward
client.forward = lambda layer, x, **rest: sent.extend(x[:, 0].tolist()) or forward(layer, x, **rest)
sharding = NamedSharding(Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model")), P("data"))
step = jax.jit(lambda x: forward(1, x))

def run(x):
    with moe_cluster.own_errors():
        y = step(jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])).block_until_ready()
    return process_allgather(y, tiled=True)

x = np.repeat(np.arange(6, dtype=np.float32)[:, None], 16, 1)
assert np.array_equal(run(x), x + 1)
assert sorted(sent) == [3 * rank, 3 * rank + 1, 3 * rank + 2], sent
x[5, 1] = np.inf
try:
    run(x)
except moe_cluster.InvalidArgumentError as error:
    print("refused:", error)
"""


def test_two_engine_processes_on_one_mesh_each_send_the_rows_that_they_hold(front):
    (port,) = free_ports(1)
    commands = [[sys.executable, "-c", ENGINE, front.address, str(port), rank] for rank in "01"]
    engines = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        first, second = (engine.communicate(timeout=120)[0] for engine in engines)
    finally:
        for engine in engines:
            engine.kill()
    assert "refused: the call failed in another process" in first
    assert "refused: x: expected finite" in second
