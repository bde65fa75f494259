"""Each option, source of routing and awkward input, against the same layer without it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import moe_cluster
from benchmarks.survey.gaps import (
    GRANITE_SHAPE,
    INPUTS,
    TINY_SHAPE,
    Gap,
    Rival,
    Scope,
    config_folder,
    in_turns,
    random_routes,
    random_rows,
)
from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.layer import make_mesh, make_plan, moe, shard_weights
from moe_cluster.spec import MeshShape

_TWO = {"mesh": "attn_dp=2"}
_OPTIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    "deterministic": {"deterministic": True},
    "two devices": _TWO,
    "two devices, gather": _TWO | {"exchange": "gather"},
    "two devices, gmm_tp": _TWO | {"backend": "gmm_tp"},
    "two devices, FP8 dispatch": _TWO | {"fp8_dispatch": True},
    "two devices, deterministic": _TWO | {"deterministic": True},
    **{f"quantize={name}": {"quantize": name} for name in ("fp8", "int8", "int4", "mxfp4", "nvfp4")},
    "int4 with int8 activations": {"quantize": "int4", "activations": "int8"},
}
_MANY_EXPERTS = TINY_SHAPE | {"num_experts": 2560, "num_hidden_layers": 1}
_NEAR_ZERO = 2.0**-64  # Rows of this size make the activations subnormal, as weights near zero do.


def gaps(scope: Scope) -> Iterator[Gap]:
    yield from _of_shape("granite's shape: ", GRANITE_SHAPE, scope)
    yield from _of_shape("a tiny layer: ", TINY_SHAPE, scope)
    yield from _spare_slots(scope)


def _of_shape(prefix: str, config: Mapping[str, Any], scope: Scope) -> Iterator[Gap]:
    with config_folder(config) as folder:
        usual: dict[str, Any] = {"load_format": "dummy", "mesh": "data=1", "max_batch_tokens": max(scope.tokens)}
        loaded = {name: moe_cluster.load(folder, **usual | own) for name, own in _OPTIONS.items()}
    layers, count, top_k = config["num_hidden_layers"], config["num_experts"], config["num_experts_per_tok"]

    def rival(experts: Any, rows: list[Any], routes: list[Any] = [{}] * INPUTS) -> Rival:
        return lambda n: experts.forward(n % layers, rows[n % INPUTS], **routes[n % INPUTS])

    for tokens in scope.tokens:
        rows, plain = random_rows(tokens, config["hidden_size"]), loaded["plain"]
        rivals = {name: rival(experts, rows) for name, experts in loaded.items()}
        rivals["the caller's logits"] = rival(plain, rows, [{"router_logits": x} for x in random_rows(tokens, count)])
        rivals["the caller's routes"] = rival(plain, rows, random_routes(tokens, count, top_k))
        rivals["skewed routes"] = rival(plain, rows, random_routes(tokens, count, top_k, skewed=True))
        rivals["values near zero"] = rival(plain, [x * _NEAR_ZERO for x in rows])
        rivals["float32 rows"] = rival(plain, [x.float() for x in rows])
        rivals["float16 rows"] = rival(plain, [x.half() for x in rows])
        yield from in_turns(rivals, tokens, prefix)
    for experts in loaded.values():
        experts.close()


def _spare_slots(scope: Scope) -> Iterator[Gap]:
    with config_folder(_MANY_EXPERTS) as folder:
        model = open_model(folder, ModelOptions(load_format="dummy"))
    plain = make_plan(model.specs[0], make_mesh(MeshShape(attn_dp=2), jax.devices()[:2]))
    plans = {"no spare slot": plain, "one spare slot": replace(plain, spare_slots=1)}
    weights = {name: shard_weights(model.reader(0), plan) for name, plan in plans.items()}

    def rival(name: str, rows: list[jax.Array]) -> Rival:
        return lambda n: moe(rows[n % INPUTS], weights[name], plans[name]).block_until_ready()

    for tokens in scope.tokens:
        rows = [jnp.asarray(x.float().numpy(), jnp.bfloat16) for x in random_rows(tokens, plain.spec.hidden)]
        yield from in_turns({name: rival(name, rows) for name in plans}, tokens, "2,560 tiny experts: ")
