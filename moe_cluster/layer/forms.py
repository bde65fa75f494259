"""What some families do round their routed experts: a latent space, a norm on each output, zero-compute experts."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from moe_cluster.kernels.contract import NOT_HERE, Routes
from moe_cluster.layer.routing import TopK
from moe_cluster.spec import Latent, LayerSpec
from moe_cluster.weights import RouterWeights


def enter_latent(x: Float[Array, "t H"], router: RouterWeights[Array]) -> Float[Array, "t L"]:
    assert router.latent_in is not None
    return _project(x, router.latent_in)


def leave_latent(y: Float[Array, "t L"], router: RouterWeights[Array], latent: Latent) -> Float[Array, "t H"]:
    assert router.latent_out is not None
    if router.latent_norm is not None:
        y = (_rms_norm(y.astype(jnp.float32), latent.norm_epsilon) * router.latent_norm).astype(y.dtype)
    return _project(y, router.latent_out)


def one_row_for_each_pair(x: Float[Array, "t H"], routes: Routes) -> tuple[Float[Array, "t*K H"], Routes]:
    """With gates of 1. An exchange then returns each expert's whole output, however its width is split."""
    top_k = routes.slots.shape[1]
    slots = jnp.pad(routes.slots.reshape(-1, 1), ((0, 0), (0, top_k - 1)), constant_values=NOT_HERE)
    return jnp.repeat(x, top_k, axis=0), Routes(slots, jnp.ones(slots.shape, jnp.float32))


def output_scales(ids: Int32[Array, "t K"], router: RouterWeights[Array]) -> Float32[Array, "t*K H"]:
    assert router.output_norm is not None
    return router.output_norm[jnp.clip(ids.reshape(-1), 0, len(router.output_norm) - 1)]


def normalise_output(outputs_and_scales: Float32[Array, "pairs 2*H"], spec: LayerSpec) -> Float32[Array, "pairs H"]:
    assert spec.output_norm
    (outputs, scales), epsilon = jnp.split(outputs_and_scales, 2, axis=1), spec.output_norm.epsilon
    if spec.output_norm.scale_first:
        return _rms_norm(outputs * (1 + scales), epsilon)
    return _rms_norm(outputs, epsilon) * scales


def weighted_sum(outputs: Float32[Array, "t*K H"], gates: Float32[Array, "t K"]) -> Float32[Array, "t H"]:
    return _sum_choices(outputs.reshape(*gates.shape, -1) * gates[:, :, None])


def add_zero_experts(y: Float[Array, "t H"], x: Float[Array, "t H"], chosen: TopK, spec: LayerSpec) -> Array:
    is_zero = (chosen.ids >= spec.num_experts) & (chosen.ids < spec.router_outputs)
    weight = _sum_choices(jnp.where(is_zero, chosen.weights.astype(jnp.float32), 0))
    return (y + weight[:, None] * x).astype(y.dtype)


def _project(x: Float[Array, "t in"], weight: Float[Array, "out in"]) -> Float[Array, "t out"]:
    if len(x) == 1:  # On a CPU, XLA takes five times as long for one row of bfloat16 as for two.
        return _project(jnp.pad(x, ((0, 1), (0, 0))), weight)[:1]
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum("ti,oi->to", x, weight, precision=precision, preferred_element_type=jnp.float32).astype(x.dtype)


def _sum_choices(terms: Float32[Array, "t K ..."]) -> Float32[Array, "t ..."]:
    """In order, since XLA orders a reduction to suit its array's shape."""
    return functools.reduce(jnp.add, list(terms.swapaxes(0, 1)))


def _rms_norm(x: Float32[Array, "rows H"], epsilon: float) -> Float32[Array, "rows H"]:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)
