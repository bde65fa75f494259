import asyncio
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import moe_cluster
from moe_cluster.wire import fp8
from tests.accelerator import OnAccelerator
from tests.service import wait_until
from tests.serving.conftest import rows

IDS, WEIGHTS = np.zeros((2, 3), int), np.ones((2, 3))


def with_value(array, value, dtype):
    array = array.astype(dtype)
    array[1, 2] = value
    return array


@pytest.fixture
def forward(call, front):
    return call(front.address)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(16,), (0, 16), (2, 3, 16), (2, 0, 16)])
def test_the_answer_has_the_kind_shape_and_dtype_of_x(forward, shape, dtype):
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    for x in (values.astype(dtype), torch.tensor(values, dtype=getattr(torch, dtype)), jnp.asarray(values, dtype)):
        y = forward(3, x)
        assert (type(y), y.shape, y.dtype) == (type(x), x.shape, x.dtype)
        assert y.tolist() == (values + 3).tolist()


def test_a_strided_tensor_with_a_gradient_and_an_answer_that_can_be_changed(forward):
    x = torch.randn(16, 5, requires_grad=True).T
    torch.testing.assert_close(forward(1, x).sub_(1), x.detach())
    assert forward(1, rows(2)).flags.writeable


def test_a_gradient_by_the_rows_or_the_routing_is_refused(forward):
    plain = {"x": torch.randn(5, 16), "topk_weights": torch.rand(5, 3)}
    for name, tensor in plain.items():
        y = forward(1, topk_ids=torch.zeros(5, 3, dtype=torch.int32), **plain | {name: tensor.clone().requires_grad_()})
        with pytest.raises(moe_cluster.GradientError):
            y.sum().backward()


def test_an_input_past_the_servers_limits_is_sent_in_parts(forward):
    x, ids = rows(7000), np.zeros((7000, 3), np.uint8)
    np.testing.assert_array_equal(forward(1, x, topk_ids=ids, topk_weights=ids + 0.5), x + 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer": 2}, r"layer: expected one of \[1, 3\], got 2"),
        ({"layer": "one"}, "layer: expected"),
        ({"x": rows(2)[:, :15]}, "x: expected a last dimension of 16, got 15"),
        ({"x": np.float32(1)}, "x: expected shape"),
        ({"x": rows(2).astype(np.float64)}, "x: expected float32, float16 or bfloat16, got float64"),
        ({"x": rows(2).astype(np.int32)}, "x: expected float32, float16 or bfloat16, got int32"),
        ({"x": with_value(rows(2), np.nan, np.float32)}, "x: expected finite values, got nan for token 1"),
        ({"x": with_value(rows(2), -np.inf, np.float16)}, "x: expected finite values, got -inf for token 1"),
        ({"x": with_value(rows(2), np.nan, ml_dtypes.bfloat16)}, "x: expected finite values"),
        ({"router_logits": np.zeros((3, 8))}, r"router_logits: expected leading dimensions \[2\]"),
        ({"router_logits": np.zeros((2, 7))}, "router_logits: expected a last dimension of 8"),
        ({"router_logits": np.full((2, 8), np.inf)}, "router_logits: expected finite"),
        ({"topk_ids": IDS}, "topk_ids: expected .* topk_ids with topk_weights"),
        ({"topk_ids": IDS, "topk_weights": WEIGHTS, "router_logits": np.zeros((2, 8))}, "router_logits alone"),
        ({"topk_ids": IDS + 8, "topk_weights": WEIGHTS}, "topk_ids: expected ids from 0 to 7, or -1 to skip, got 8"),
        ({"topk_ids": IDS - 2, "topk_weights": WEIGHTS}, "topk_ids: .* got -2"),
        ({"topk_ids": IDS + 2**32, "topk_weights": WEIGHTS}, "topk_ids: .* got 4294967296"),
        ({"topk_ids": WEIGHTS, "topk_weights": WEIGHTS}, "topk_ids: expected integers"),
        ({"topk_ids": IDS, "topk_weights": WEIGHTS * np.nan}, "topk_weights: expected finite"),
    ],
)
def test_bad_input_is_named(forward, changes, message):
    with pytest.raises(moe_cluster.InvalidArgumentError, match=message):
        forward(**{"layer": 1, "x": rows(2)} | changes)


@pytest.mark.parametrize("change", ["t_", "unsqueeze_", "resize_", "shape"])
def test_an_answer_has_the_shape_that_x_had_when_it_was_submitted(front, change):
    front.replica.open.clear()
    x = rows(3) if change == "shape" else torch.tensor(rows(3))
    future = front.client.submit(1, x)
    if change == "shape":
        x.resize((16, 3), refcheck=False)
    else:
        getattr(x, change)(*{"t_": (), "unsqueeze_": (0,), "resize_": (2, 2)}[change])
    front.replica.open.set()
    assert future.result().tolist() == (rows(3) + 1).tolist()


def test_one_client_shared_by_threads(front):
    def call(n):
        y = front.client.forward(3, rows(n, n)) if n % 2 else front.client.submit(3, rows(n, n)).result()
        return np.array_equal(y, rows(n, n) + 3)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(60)))


def test_the_async_client_runs_calls_together_and_withdraws_a_cancelled_one(front):
    async def scenario():
        async with moe_cluster.AsyncClient(front.address, transport=front.transport) as client:
            assert await client.describe() == front.client.describe() == front.description
            front.replica.open.clear()
            tasks = [asyncio.create_task(client.forward(1, rows(n))) for n in (1, 2, 4, 8)]
            await asyncio.to_thread(wait_until, lambda: front.traffic()["requests"] == 4)
            with pytest.raises(moe_cluster.DeadlineExceededError):
                await client.forward(3, rows(1), timeout=0.05)
            doomed = asyncio.create_task(client.forward(3, rows(64)))
            await asyncio.to_thread(wait_until, lambda: front.traffic()["requests"] == 6)
            doomed.cancel()
            await asyncio.to_thread(wait_until, lambda: front.traffic()["queued_bytes"] < 5 * 2048)
            front.replica.open.set()
            assert [len(y) for y in await asyncio.gather(*tasks)] == [1, 2, 4, 8]
            return (await client.status())["traffic"]["tokens"]

    assert asyncio.run(scenario()) == 15


def test_a_server_that_is_not_there_is_unavailable(front, forward):
    front.stop()
    with pytest.raises(moe_cluster.UnavailableError, match=front.address):
        forward(1, rows(1), timeout=1)


def test_a_silent_peer_cannot_outlast_the_deadline():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = moe_cluster.Client(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.2)
        with client:
            with pytest.raises(moe_cluster.DeadlineExceededError):
                client.forward(1, rows(1))
            assert isinstance(client.submit(1, rows(1)).exception(timeout=10), moe_cluster.DeadlineExceededError)


@pytest.mark.parametrize("timeout", [None, float("inf")])
def test_no_time_limit(front, timeout):
    with front.connect(timeout=timeout) as client:
        assert len(client.forward(1, rows(2))) == len(client.submit(1, rows(2)).result()) == 2


def test_the_client_imports_neither_jax_nor_ray_nor_torch():
    program = (
        "import sys; from moe_cluster import AsyncClient, Client; print({'jax', 'ray', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


@pytest.mark.parametrize("tokens", [0, 3, 7000])
def test_fp8_rows_are_rounded_once_each_way(front, call, tokens):
    def rounded(x):
        return fp8.unpack(fp8.pack(x), np.float32)

    x = rows(tokens) * np.logspace(-3, 3, tokens, dtype=np.float32)[:, None]
    np.testing.assert_array_equal(call(front.address, fp8=True)(3, x), rounded(rounded(x) + 3))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_fp8_hides_no_bad_value(front, value):
    with front.connect(fp8=True) as client, pytest.raises(ValueError, match=r"finite.* token 1"):
        client.forward(1, with_value(rows(2), value, np.float32))


@pytest.mark.parametrize("tokens", [2, 7000], ids=["on this thread", "in waves"])
def test_the_callers_work_runs_once_while_its_rows_are_away(front, tokens):
    x, seen = rows(tokens), []
    front.client.forward(1, x)
    front.replica.steps.clear()
    front.replica.open.clear()

    def work():
        wait_until(lambda: front.replica.steps, 30)
        seen.append(threading.current_thread())
        front.replica.open.set()

    def fail():
        raise ConnectionResetError("the caller's own")

    np.testing.assert_array_equal(front.client.forward(1, x, meanwhile=work), x + 1)
    assert seen == [threading.current_thread()]
    with pytest.raises(ConnectionResetError, match="the caller's own"):
        front.client.forward(1, x, meanwhile=fail)


def test_tensors_on_an_accelerator_come_to_the_host_in_one_transfer(front):
    x, ids = torch.tensor(rows(6)).bfloat16()[::2], torch.zeros(3, 3, dtype=torch.int64)
    with OnAccelerator.counting() as waits:
        given = [OnAccelerator(tensor) for tensor in (x, ids, torch.ones(3, 3).half())]
        y = front.client.forward(1, given[0], topk_ids=given[1], topk_weights=given[2])
    assert len(waits) == 1
    assert torch.equal(y.values, x + 1)
