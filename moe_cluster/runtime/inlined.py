"""`load`'s experts inside a caller's JAX program. The layer is traced there too: a callback may not use JAX."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from moe_cluster.errors import ConfigError
from moe_cluster.layer import LayerWeights, Plan, TopK, moe
from moe_cluster.traced.call import TracedCall
from moe_cluster.traced.devices import on_devices, varying_along, varying_axes


def inline(call: TracedCall, plans: Mapping[int, Plan], weights: Mapping[int, LayerWeights[jax.Array]]) -> jax.Array:
    """Experts that were loaded on one device run on each of the caller's, for its own rows."""
    own_mesh, callers = plans[call.candidates[0]].mesh, jax.sharding.get_abstract_mesh()
    arrays, held = [call.x, *call.routing], (call.layer, [weights[layer] for layer in call.candidates])

    def compute(arrays: list[jax.Array], layer: int | jax.Array, own: list[LayerWeights[jax.Array]]) -> jax.Array:
        x, *given = (lax.collapse(array[None], 0, -1) for array in arrays)
        routing = TopK(*given) if len(given) == 2 else next(iter(given), None)
        axes = varying_axes(*arrays, jnp.asarray(layer))

        def one_layer(number: int, weights: LayerWeights[jax.Array]) -> jax.Array:
            return varying_along(axes, moe(x, weights, plans[number], routing)).reshape(arrays[0].shape)

        branches = [partial(one_layer, *one) for one in zip(call.candidates, own, strict=True)]
        if isinstance(call.layer, int):
            return branches[0]()
        matches = jnp.array(call.candidates) == layer
        # A program cannot raise, so a number that is no layer's gives NaN.
        return jnp.where(matches.any(), lax.switch(matches.argmax(), branches), jnp.nan)

    if own_mesh.size == 1:
        return on_devices(lambda mesh, copies, arrays, held: compute(arrays, *held), arrays, held)
    if not (callers.empty or callers == own_mesh.abstract_mesh):
        raise ConfigError(
            f"these experts are split over {own_mesh.size} devices on a mesh of their own, and cannot run on "
            "the caller's; give `load` mesh='data=1', or put the layer on your mesh with moe_cluster.layer.moe"
        )
    return compute(arrays, *held)
