"""Each way in, with each kind of array, against `load` with torch tensors. The layers have granite's shape."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

import moe_cluster
from benchmarks.service.rig import service
from benchmarks.survey.gaps import GRANITE_SHAPE, INPUTS, Gap, Rival, Scope, config_folder, in_turns, random_rows
from moe_cluster import AsyncClient, Client
from moe_cluster.arrays import to_numpy
from moe_cluster.integrations.torchax import place
from moe_cluster.layer import moe

Forward = Callable[[int, Any], Any]
_LAYERS = 6


def gaps(scope: Scope) -> Iterator[Gap]:
    settings: dict[str, Any] = {"load_format": "dummy", "max_batch_tokens": max(scope.tokens)}
    with ExitStack() as stack:
        folder = stack.enter_context(config_folder(GRANITE_SHAPE))
        local = stack.enter_context(moe_cluster.load(folder, mesh="data=1", **settings))
        address = stack.enter_context(service(folder, **settings))
        on_two = stack.enter_context(Client(stack.enter_context(service(folder, devices_per_host=2, **settings))))
        direct = stack.enter_context(Client(address))
        by_grpc = stack.enter_context(Client(address, transport="grpc"))
        in_fp8 = stack.enter_context(Client(address, fp8=True))
        loop = stack.enter_context(asyncio.Runner()).get_loop()
        awaited = AsyncClient(address)
        stack.callback(lambda: loop.run_until_complete(awaited.close()))
        plan, placed = local.runtime.sharding.plan, local.runtime.weights.layers
        inlined = jax.jit(lambda experts, layer, x: experts.forward(layer, x), static_argnums=1)
        ways: dict[str, tuple[Forward, list[str]]] = {
            "`load`": (local.forward, ["torch", "NumPy", "JAX", "torchax"]),
            "`load` under `jit`": (partial(inlined, local), ["JAX"]),
            "`moe`": (lambda layer, x: moe(x, placed[layer].weights, plan), ["JAX"]),
            "`Client.forward`": (direct.forward, ["torch", "NumPy", "JAX"]),
            "`Client.forward` under `jit`": (jax.jit(direct.forward), ["JAX"]),
            "`Client.submit`": (lambda layer, x: direct.submit(layer, x).result(), ["NumPy"]),
            "`AsyncClient`": (lambda layer, x: loop.run_until_complete(awaited.forward(layer, x)), ["NumPy"]),
            "a host of two devices": (on_two.forward, ["NumPy"]),
            "gRPC": (by_grpc.forward, ["NumPy"]),
            "`fp8=True`": (in_fp8.forward, ["NumPy"]),
        }
        kinds: dict[str, Callable[[torch.Tensor], Any]] = {
            "torch": lambda x: x,
            "NumPy": partial(to_numpy, "x"),
            "JAX": lambda x: jnp.asarray(to_numpy("x", x)),
            "torchax": lambda x: place(x, plan.mesh),
        }
        for tokens in scope.tokens:
            rows = {kind: list(map(convert, random_rows(tokens, plan.spec.hidden))) for kind, convert in kinds.items()}
            rivals = {f"{way}, {kind}": _rival(call, rows[kind]) for way, (call, own) in ways.items() for kind in own}
            for rival in rivals.values():  # A layer may have a program of its own to compile.
                for layer in range(_LAYERS):
                    rival(layer)
            yield from in_turns(rivals, tokens)


def _rival(forward: Forward, rows: list[Any]) -> Rival:
    def call(number: int) -> None:
        y = forward(number % _LAYERS, rows[number % INPUTS])
        if isinstance(y, jax.Array):
            y.block_until_ready()

    return call
