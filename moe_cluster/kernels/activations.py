"""The gated activations, for kernels written in JAX."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from moe_cluster.spec import Activation


def activate(gate: Float32[Array, "..."], up: Float32[Array, "..."], activation: Activation) -> Float32[Array, "..."]:
    if activation.name == "silu":
        return jax.nn.silu(gate) * up
    if activation.name == "swigluoai":
        gate = jnp.minimum(gate, activation.limit)
        up = jnp.clip(up, -activation.limit, activation.limit)
        return (up + 1) * gate * jax.nn.sigmoid(activation.alpha * gate)
    return jax.nn.gelu(gate, approximate=activation.name == "gelu_tanh") * up
