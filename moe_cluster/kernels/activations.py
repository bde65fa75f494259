"""The gated activations, for kernels written in JAX."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from moe_cluster.spec import Activation


def activate(
    gate: Float32[Array, "..."], up: Float32[Array, "..."] | float, activation: Activation
) -> Float32[Array, "..."]:
    """An expert without a gate passes its one product as `gate`, and 1 as `up`."""
    name, alpha, limit = activation.name, activation.alpha, activation.limit
    if name == "silu":
        return jax.nn.silu(gate) * up
    if name == "swigluoai":
        gate = jnp.minimum(gate, limit)
        up = jnp.clip(up, -limit, limit)
        return (up + 1) * gate * jax.nn.sigmoid(alpha * gate)
    if name == "relu2":
        positive = jnp.maximum(gate, 0)
        return positive * positive * up
    if name == "clamp_silu":
        return jax.nn.silu(jnp.minimum(gate, limit)) * jnp.clip(up, -limit, limit)
    if name == "silu_clamp":
        return jnp.minimum(jax.nn.silu(gate), limit) * jnp.clip(up, -limit, limit)
    if name == "softcap":
        return alpha * jnp.tanh(gate / alpha) * jax.nn.sigmoid(gate) * (limit * jnp.tanh(up / limit))
    return jax.nn.gelu(gate, approximate=name == "gelu_tanh") * up
