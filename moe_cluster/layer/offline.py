"""Compiles a layer with the real TPU compiler, for chips that this machine does not have."""

import functools
import importlib.util
import os
import re
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from moe_cluster.errors import ConfigError
from moe_cluster.layer.forward import step
from moe_cluster.layer.plan import Plan
from moe_cluster.layer.weights import abstract_weights
from moe_cluster.planning.buckets import token_multiple

# libtpu's name for each chip, and the dimensions of its slices.
_CHIPS = {"v5e": ("v5e", 2), "v5p": ("v5p", 3), "v6e": ("v6e", 2), "v7x": ("tpu7x", 3)}

# Without these, libtpu asks the cloud's metadata server what machine it is on, and locks out other processes.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}


@dataclass(frozen=True)
class CompiledLayer:
    temp_bytes: int  # of HBM on each device, beside the weights, the input and the output
    text: str = field(repr=False)  # the optimised HLO


@functools.cache
def absent_devices(chip: str, topology: str) -> tuple[jax.Device, ...]:
    """The devices of a slice, such as `("v6e", "4x4")`: programs compile for them, and cannot run."""
    if chip not in _CHIPS:
        raise ConfigError(f"chip must be one of {', '.join(_CHIPS)}; got {chip!r}")
    name, dimensions = _CHIPS[chip]
    if not re.fullmatch("x".join([r"[1-9]\d*"] * dimensions), topology):
        raise ConfigError(f"a {chip} topology looks like {'x'.join('2' * dimensions)}; got {topology!r}")
    if importlib.util.find_spec("libtpu") is None:
        raise ConfigError("compiling for a TPU needs libtpu, on x86-64 Linux: pip install 'moe-cluster[tpu]'")
    for variable, value in _OFFLINE.items():
        os.environ.setdefault(variable, value)
    try:
        return tuple(topologies.get_topology_desc(f"{name}:{topology}", "tpu").devices)
    except jax.errors.JaxRuntimeError as error:
        raise ConfigError(f"the TPU compiler knows no slice {chip}:{topology}: {error}") from error


def trace_layer(plan: Plan, tokens: int) -> jax.stages.Traced:
    """The whole block's `step` on a bucket of `tokens`, sharded as the service shards it."""
    spec, multiple = plan.spec, token_multiple(plan.spec.routing.top_k, plan.shape)
    if tokens < 1 or tokens % multiple:
        raise ConfigError(f"a bucket on the mesh {plan.shape} is a multiple of {multiple} tokens; got {tokens}")
    x = jax.ShapeDtypeStruct((tokens, spec.hidden), spec.dtype, sharding=plan.token_sharding)
    counts = jax.ShapeDtypeStruct((plan.shape.token_shards,), jnp.int32, sharding=plan.token_sharding)
    return jax.jit(step, static_argnames="plan").trace(x, abstract_weights(plan), plan, None, counts)


def compile_layer(plan: Plan, tokens: int) -> CompiledLayer:
    compiled = trace_layer(plan, tokens).lower().compile()
    memory, text = compiled.memory_analysis(), compiled.as_text()
    assert memory is not None and text is not None
    return CompiledLayer(memory.temp_size_in_bytes, text)
