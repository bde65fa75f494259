"""Weights that the caller holds, with all of a layer's experts stacked in one array, as engines have them."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Shaped

from moe_cluster.arrays import is_torchax, to_host
from moe_cluster.errors import ConfigError
from moe_cluster.formats import STORAGE, Element, WeightFormat
from moe_cluster.kernels.contract import ExpertWeights, LayerWeights, Projection
from moe_cluster.layer import repacking
from moe_cluster.layer.forward import Given, moe
from moe_cluster.layer.plan import Plan, make_plan
from moe_cluster.layer.weights import abstract_weights, shard_weights
from moe_cluster.spec import (
    Activation,
    Choices,
    ComputeDtype,
    ExpertSpec,
    Formats,
    GatesOn,
    LayerSpec,
    MeshRoles,
    Routing,
)
from moe_cluster.weights import HostLayer

# By the name of an array's dtype. No kernel takes 4-bit floats with float scales, and FP8 holds each of them exactly.
_ELEMENTS: dict[str, Element] = {
    "float32": "float32",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float8_e4m3fn": "fp8",
    "float4_e2m1fn": "fp8",
    "int8": "int8",
    "int4": "int4",
    "uint8": "mxfp4",
}
_ARRAYS = ("w13", "w2", "w13_bias", "w2_bias", "w13_scale", "w2_scale", "selection_bias")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ShardedExperts:
    """Routed experts, packed for a kernel and sharded over a mesh. Pass it to a jitted function as an argument."""

    weights: LayerWeights[jax.Array]
    plan: Plan = field(metadata={"static": True})

    def __call__(self, x: Float[Array, "T H"], routing: Given) -> Float[Array, "T H"]:
        """`routing` is the router's logits, or a `TopK`."""
        if routing is None:
            raise ConfigError("stacked experts have no router: give its logits, or a TopK")
        return moe(x, self.weights, self.plan, routing)


@partial(jax.tree_util.register_dataclass, data_fields=_ARRAYS, meta_fields=("interleaved", "activation", "gates_on"))
@dataclass(frozen=True, eq=False)
class StackedExperts:
    """A layer's routed experts, as NumPy, JAX or torch arrays. Scales split a row's inputs into equal blocks.

    uint8 weights are MXFP4: two values to a byte, low nibble first, with uint8 exponents as scales.
    """

    w13: Shaped[Any, "E 2*I H"]  # the gate's rows, then the up projection's
    w2: Shaped[Any, "E H I"]
    w13_bias: Float[Any, "E 2*I"] | None = None
    w2_bias: Float[Any, "E H"] | None = None
    w13_scale: Shaped[Any, "E blocks 1 2*I"] | None = None
    w2_scale: Shaped[Any, "E blocks 1 H"] | None = None
    selection_bias: Float[Any, " E"] | None = None  # vLLM's `e_score_correction_bias`
    interleaved: bool = False  # gate and up rows alternate, as in gpt-oss
    activation: Activation = Activation()
    gates_on: GatesOn = "output"

    @classmethod
    def of_vllm(cls, layer: Any) -> "StackedExperts":
        """From an unquantised vLLM MoE layer, before `process_weights_after_loading` repacks it for a kernel."""
        experts, config = layer.routed_experts, layer.moe_config
        if config.tp_size > 1 or config.ep_size > 1 or not hasattr(experts, "w13_weight"):
            raise ConfigError(f"{layer.layer_name} does not hold whole experts as w13_weight and w2_weight")
        name, usual = config.activation.value, Activation()
        return cls(
            experts.w13_weight,
            experts.w2_weight,
            getattr(experts, "w13_bias", None),
            getattr(experts, "w2_bias", None),
            selection_bias=experts.e_score_correction_bias,
            interleaved=name == "swigluoai",
            activation=Activation(name, config.swiglu_alpha or usual.alpha, config.swiglu_limit or usual.limit),
            gates_on="input" if experts.apply_router_weight_on_input else "output",
        )

    def shard(
        self,
        routing: Routing,
        mesh: Mesh,
        *,
        roles: MeshRoles = MeshRoles(),
        choices: Choices = Choices(),
        dtype: ComputeDtype | None = None,
    ) -> ShardedExperts:
        """Packs the weights, once. JAX arrays never leave the devices; others are read one expert at a time.

        `dtype` defaults to float32 for float32 and float16 weights, and otherwise to bfloat16.
        """
        stacked = self._as_arrays()
        plan = make_plan(stacked.spec(routing, dtype), mesh, choices, roles)
        if not isinstance(stacked.w13, jax.Array):
            return ShardedExperts(shard_weights(stacked._host_layer(plan.spec), plan), plan)
        shardings = jax.tree.map(lambda leaf: leaf.sharding, abstract_weights(plan))
        on_mesh = jax.tree.map(partial(repacking.on_mesh, plan=plan), stacked)
        pack = jax.jit(StackedExperts.laid_out, static_argnums=(1, 2), out_shardings=shardings)
        return ShardedExperts(pack(on_mesh, plan, True), plan)

    def spec(self, routing: Routing, dtype: ComputeDtype | None = None) -> LayerSpec:
        """Checks the arrays' shapes and dtypes. They are NumPy's or JAX's."""
        inward, down = _format("w13", self.w13, self.w13_scale), _format("w2", self.w2, self.w2_scale)
        count, hidden, width = _shape(self.w2)
        if _shape(self.w13) != (count, 2 * width, hidden):
            raise ConfigError(f"w13 must be {[count, 2 * width, hidden]} to match w2; got {list(_shape(self.w13))}")
        if (self.w13_bias is None) != (self.w2_bias is None):
            raise ConfigError("give both w13_bias and w2_bias, or neither")
        if routing.selection_bias != (self.selection_bias is not None):
            raise ConfigError("give a selection_bias tensor exactly when the routing has selection_bias=True")
        shapes = {"w13_bias": (count, 2 * width), "w2_bias": (count, hidden), "selection_bias": (count,)}
        for name, shape in shapes.items():
            array = getattr(self, name)
            if array is not None and array.shape != shape:
                raise ConfigError(f"{name} must be {list(shape)}; got {list(array.shape)}")
        formats = Formats(inward, inward, down)
        experts = ExpertSpec(width, self.activation, self.w2_bias is not None, self.gates_on, formats)
        usual: ComputeDtype = "float32" if inward.element in ("float32", "float16") else "bfloat16"
        return LayerSpec(hidden, count, routing, experts, dtype=dtype or usual)

    def laid_out(self, plan: Plan, packed: bool) -> LayerWeights[jax.Array]:
        """Inside a program: by slot and shard, and with `packed` in the kernel's own layout."""

        def lay_out(stacked: StackedExperts) -> LayerWeights[jax.Array]:
            experts = repacking.by_slot_and_shard(stacked._projections(plan.spec.experts), plan)
            if packed:
                pack = partial(repacking.pack_stack, kernel=plan.kernel, spec=plan.spec.experts)
                experts = jax.vmap(pack, in_axes=1, out_axes=1)(experts)
            return repacking.layer_weights(experts, stacked.selection_bias, plan)

        if not plan.mesh.explicit_axes:
            return lay_out(self)
        # Explicit axes refuse to cut or pad a sharded dimension.
        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, abstract_weights(plan))
        with jax.sharding.use_abstract_mesh(plan.mesh.abstract_mesh):
            return jax.sharding.auto_axes(lay_out, out_sharding=specs)(self)

    def _projections(self, spec: ExpertSpec) -> ExpertWeights[Any]:
        """Each holds its matrices' arrays, with the experts as a first dimension."""
        inward = _projection(self.w13, self.w13_scale, self.w13_bias, spec.formats.up)
        gate = slice(0, None, 2) if self.interleaved else slice(spec.width)
        up = slice(1, None, 2) if self.interleaved else slice(spec.width, None)
        return ExpertWeights(
            jax.tree.map(lambda array: array[:, gate], inward),
            jax.tree.map(lambda array: array[:, up], inward),
            _projection(self.w2, self.w2_scale, self.w2_bias, spec.formats.down),
        )

    def _as_arrays(self) -> "StackedExperts":
        def convert(name: str, array: Any) -> Any:
            if is_torchax(array):
                return array.jax()
            return array if array is None or isinstance(array, jax.Array) else to_host(name, array)

        return replace(self, **{name: convert(name, getattr(self, name)) for name in _ARRAYS})

    def _host_layer(self, spec: LayerSpec) -> HostLayer:
        stacks = jax.tree.map(np.asarray, self)._projections(spec.experts)
        own = (jax.tree.map(lambda array, index=index: array[index], stacks) for index in range(spec.num_experts))
        experts = [repacking.as_expert(one, spec.experts) for one in own]
        return HostLayer(jax.tree.map(np.asarray, repacking.router(spec, self.selection_bias)), experts)


def _shape(weight: Any) -> tuple[int, int, int]:
    count, outputs, items = weight.shape
    return count, outputs, items * (2 if weight.dtype == np.uint8 else 1)


def _format(name: str, weight: Any, scale: Any) -> WeightFormat:
    element = _ELEMENTS.get(weight.dtype.name)
    if weight.ndim != 3 or not weight.size or element is None:
        expected = f"[experts, out, in] of {', '.join(_ELEMENTS)}"
        raise ConfigError(f"{name} must be {expected}; got {weight.dtype}{list(weight.shape)}")
    if (scale is not None) != (weight.dtype.itemsize == 1):
        raise ConfigError(f"{name} is {element}, which {'needs' if scale is None else 'takes no'} {name}_scale")
    if scale is None:
        return WeightFormat(element)
    count, outputs, inputs = _shape(weight)
    blocks = scale.shape[1] if scale.ndim == 4 else 0
    if scale.shape != (count, blocks, 1, outputs) or not blocks or inputs % blocks:
        expected = f"[{count}, blocks, 1, {outputs}], where blocks divides {inputs}"
        raise ConfigError(f"{name}_scale must be {expected}; got {list(scale.shape)}")
    if scale.dtype.name not in (("uint8",) if element == "mxfp4" else ("float32", "float16", "bfloat16")):
        expected = "uint8 exponents" if element == "mxfp4" else "floats"
        raise ConfigError(f"{name}_scale must be {expected}; got {scale.dtype}")
    if element == "int4" and inputs % 2:
        raise ConfigError(f"{name} is int4, so it needs an even number of inputs; got {inputs}")
    return WeightFormat(element, None if blocks == 1 and element != "mxfp4" else inputs // blocks)


def _projection(weight: Any, scale: Any, bias: Any, format: WeightFormat) -> Projection[Any]:
    if format.element == "int4":
        codes = weight.astype(jnp.int8).view(jnp.uint8) & 15
        weight = codes[..., 0::2] | codes[..., 1::2] << 4
    elif weight.dtype != STORAGE[format.element]:
        weight = weight.astype(jnp.float32).astype(STORAGE[format.element])
    scales = None if scale is None else scale[:, :, 0].swapaxes(1, 2).astype(format.scale_dtype)
    return Projection(weight, scales, None if bias is None else bias.astype(jnp.float32))
