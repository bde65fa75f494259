"""How rows that entered at one host reach the other hosts that hold their token shard."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_cluster.layer.devices import index_along
from moe_cluster.layer.plan import Plan


def from_first_copy(bits: Array, plan: Plan) -> Array:
    """Every device that holds a token shard gets the first one's values. The others may have been given anything."""
    axes, by_token = plan.roles.token_copies, plan.token_sharding.spec

    def on_device(own: Array) -> Array:
        is_first = index_along(axes, plan) == 0
        # A sum of one value and zeros is exact in any order. An ordered sum would round integers to float32.
        return lax.psum(jnp.where(is_first, own, 0), plan.split(axes))

    return jax.shard_map(on_device, mesh=plan.mesh, in_specs=by_token, out_specs=by_token, check_vma=False)(bits)
