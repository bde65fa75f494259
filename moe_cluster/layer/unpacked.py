"""The layer on stacked weights that are arguments of the caller's program, and so are packed in every call."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Shaped

from moe_cluster.errors import ConfigError
from moe_cluster.formats import WeightFormat
from moe_cluster.kernels.contract import NOT_HERE, ExpertWeights, Kernel, Routes
from moe_cluster.layer import repacking
from moe_cluster.layer.forward import moe
from moe_cluster.layer.plan import make_plan
from moe_cluster.layer.stacked import StackedExperts
from moe_cluster.spec import Activation, Choices, ExpertSpec, MeshRoles, Routing
from moe_cluster.weights import Expert


@partial(jax.jit, static_argnames=("topk", "renormalize", "mesh", "use_ep", "activation"))
def fused_moe(
    hidden_states: Float[Array, "T H"],
    w1: Shaped[Array, "E 2*I H"],
    w2: Shaped[Array, "E H I"],
    w1_scale: Shaped[Array, "E blocks 1 2*I"] | None,
    w2_scale: Shaped[Array, "E blocks 1 H"] | None,
    w1_bias: Float[Array, "E 1 2*I"] | None,
    w2_bias: Float[Array, "E 1 H"] | None,
    gating_output: Float[Array, "T E"],
    topk: int,
    renormalize: bool,
    mesh: Mesh,
    use_ep: bool,
    activation: str | Activation = "silu",
) -> Float[Array, "T H"]:
    """The routed experts, by a softmax over `gating_output`. `w1` has the gate's rows first.

    Tokens are split over the mesh's `data` axis. Its other axes split the experts with `use_ep`, and else their width.
    """
    function = activation if isinstance(activation, Activation) else Activation(activation)  # type: ignore[arg-type]
    biases = _bias("w1_bias", w1_bias), _bias("w2_bias", w2_bias)
    stacked = StackedExperts(w1, w2, *biases, w1_scale, w2_scale, activation=function)
    is_narrow = hidden_states.dtype == jnp.bfloat16
    spec = stacked.spec(Routing(topk, renormalize=bool(renormalize)), "bfloat16" if is_narrow else "float32")

    data = tuple(axis for axis in mesh.axis_names if axis == "data")
    others = tuple(axis for axis in mesh.axis_names if axis != "data")
    roles = MeshRoles(data, (), others if use_ep else (), () if use_ep else others)
    plan = make_plan(spec, mesh, Choices("gmm_ep" if use_ep else "gmm_tp", "gather"), roles)
    weights = stacked.laid_out(plan, packed=False)
    kernel = _PackingFirst(plan.kernel, pairs=len(hidden_states) * topk)
    return moe(hidden_states, weights, replace(plan, kernel=kernel), gating_output)


@dataclass(frozen=True)
class _PackingFirst:
    """A kernel that takes a device's experts as they were given. It packs only those that a small step can use."""

    inner: Kernel
    pairs: int  # of a token and an expert, in the whole step

    @property
    def name(self) -> str:
        return f"unpacked {self.inner.name}"

    def decodes(self, format: WeightFormat) -> bool:
        return self.inner.decodes(format)

    def pack(self, expert: Expert) -> ExpertWeights[np.ndarray]:
        return self.inner.pack(expert)

    def experts(
        self, x: Float[Array, "rows H"], routes: Routes, weights: ExpertWeights[Array], spec: ExpertSpec
    ) -> Float[Array, "rows H"]:
        slots = routes.slots
        if self.pairs < (count := len(weights.up.values)):
            is_used = (slots.reshape(-1, 1) == jnp.arange(count)).any(axis=0)
            (used,) = jnp.nonzero(is_used, size=self.pairs)
            weights = jax.tree.map(lambda array: array[used], weights)
            slots = jnp.where(slots < 0, NOT_HERE, jnp.cumsum(is_used, dtype=jnp.int32)[slots] - 1)
        packed = repacking.pack_stack(weights, self.inner, spec)
        return self.inner.experts(x, Routes(slots, routes.gates), packed, spec)


def _bias(name: str, bias: Array | None) -> Array | None:
    if bias is not None and (bias.ndim != 3 or bias.shape[1] != 1):
        raise ConfigError(f"{name} must be [experts, 1, out]; got {list(bias.shape)}")
    return None if bias is None else bias[:, 0]
