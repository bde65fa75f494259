"""Torch weights in vLLM's layout, read one expert at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from moe_cluster.errors import ConfigError
from moe_cluster.formats import STORAGE, Element, Matrix, WeightFormat
from moe_cluster.integrations.torchax.compat import torchax
from moe_cluster.spec import Activation, ComputeDtype, ExpertSpec, Formats, GatesOn, LayerSpec, Routing
from moe_cluster.weights import Expert, HostLayer, RouterWeights

_ELEMENTS: dict[torch.dtype, Element] = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float8_e4m3fn: "fp8",
    torch.int8: "int8",
    torch.uint8: "mxfp4",
}


@dataclass(frozen=True, eq=False)
class StackedExperts:
    """A layer's routed experts. Scales split a row's inputs into equal blocks.

    uint8 weights are MXFP4: two values to a byte, low nibble first, with uint8 exponents as scales.
    """

    w13: Shaped[Tensor, "E 2*I H"]  # the gate's rows, then the up projection's
    w2: Shaped[Tensor, "E H I"]
    w13_bias: Float[Tensor, "E 2*I"] | None = None
    w2_bias: Float[Tensor, "E H"] | None = None
    w13_scale: Shaped[Tensor, "E blocks 1 2*I"] | None = None
    w2_scale: Shaped[Tensor, "E blocks 1 H"] | None = None
    selection_bias: Float[Tensor, " E"] | None = None  # vLLM's `e_score_correction_bias`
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

    def read(self, routing: Routing, dtype: ComputeDtype | None = None) -> tuple[LayerSpec, HostLayer]:
        """`dtype` defaults to float32 for float32 and float16 weights, and otherwise to bfloat16."""
        w13, w2 = _matrices("w13", self.w13, self.w13_scale), _matrices("w2", self.w2, self.w2_scale)
        count, (hidden, width) = len(w2), w2[0].shape
        if (len(w13), *w13[0].shape) != (count, 2 * width, hidden):
            raise ConfigError(f"w13 must be {[count, 2 * width, hidden]} to match w2; got {[len(w13), *w13[0].shape]}")
        if (self.w13_bias is None) != (self.w2_bias is None):
            raise ConfigError("give both w13_bias and w2_bias, or neither")
        if routing.selection_bias != (self.selection_bias is not None):
            raise ConfigError("give a selection_bias tensor exactly when the routing has selection_bias=True")
        b13, b2 = _floats("w13_bias", self.w13_bias, count, 2 * width), _floats("w2_bias", self.w2_bias, count, hidden)
        gate, up = (slice(0, None, 2), slice(1, None, 2)) if self.interleaved else (slice(width), slice(width, None))

        def expert(e: int) -> Expert:
            biases = () if b13 is None or b2 is None else (b13[e, gate], b13[e, up], b2[e])
            return Expert(w13[e].rows(gate), w13[e].rows(up), w2[e], *biases)

        formats = Formats(w13[0].format, w13[0].format, w2[0].format)
        dtype = dtype or ("float32" if formats.gate.element in ("float32", "float16") else "bfloat16")
        experts = ExpertSpec(width, self.activation, b2 is not None, self.gates_on, formats)
        # The caller brings the logits, so the router's own weight and bias are never used.
        unused_bias = np.zeros(count, np.float32) if routing.router_bias else None
        selection_bias = _floats("selection_bias", self.selection_bias, count)
        router = RouterWeights(np.zeros((hidden, count), np.float32), unused_bias, selection_bias)
        return LayerSpec(hidden, count, routing, experts, dtype=dtype), HostLayer(router, [*map(expert, range(count))])


def to_host(tensor: Tensor) -> np.ndarray:
    """Shares the memory of a tensor on the CPU."""
    if hasattr(tensor, "jax"):
        return np.asarray(torchax.interop.jax_view(tensor))
    if tensor.is_meta:
        raise ConfigError("a weight is on the meta device, and has no values; load it first")
    # Past torchax's own handling of `to` and `view`, should its environment be active.
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        tensor = tensor.detach().cpu()
        if tensor.dtype not in (torch.bfloat16, torch.float8_e4m3fn):
            return tensor.numpy()
        bits = tensor.view(torch.int16 if tensor.dtype == torch.bfloat16 else torch.int8)
        return bits.numpy().view(STORAGE[_ELEMENTS[tensor.dtype]])


def _matrices(name: str, weight: Tensor, scale: Tensor | None) -> list[Matrix]:
    if weight.ndim != 3 or not weight.numel() or weight.dtype not in _ELEMENTS:
        expected = f"[experts, out, in] of {', '.join(map(str, _ELEMENTS))}"
        raise ConfigError(f"{name} must be {expected}; got {weight.dtype}{list(weight.shape)}")
    element, values = _ELEMENTS[weight.dtype], to_host(weight)
    if (scale is not None) != (weight.dtype.itemsize == 1):
        raise ConfigError(f"{name} is {element}, which {'needs' if scale is None else 'takes no'} {name}_scale")
    if scale is None:
        return [Matrix(WeightFormat(element), matrix) for matrix in values]
    count, outputs, inputs = weight.shape[0], weight.shape[1], weight.shape[2] * (2 if element == "mxfp4" else 1)
    blocks = scale.shape[1] if scale.ndim == 4 else 0
    if tuple(scale.shape) != (count, blocks, 1, outputs) or not blocks or inputs % blocks:
        expected = f"[{count}, blocks, 1, {outputs}], where blocks divides {inputs}"
        raise ConfigError(f"{name}_scale must be {expected}; got {list(scale.shape)}")
    if scale.dtype not in ((torch.uint8,) if element == "mxfp4" else (torch.float32, torch.float16, torch.bfloat16)):
        raise ConfigError(
            f"{name}_scale must be {'uint8 exponents' if element == 'mxfp4' else 'floats'}; got {scale.dtype}"
        )
    format = WeightFormat(element, None if blocks == 1 and element != "mxfp4" else inputs // blocks)
    scales = to_host(scale)[:, :, 0].astype(format.scale_dtype)
    return [Matrix(format, matrix, factors.T) for matrix, factors in zip(values, scales, strict=True)]


def _floats(name: str, tensor: Tensor | None, *shape: int) -> np.ndarray | None:
    if tensor is not None and tuple(tensor.shape) != shape:
        raise ConfigError(f"{name} must be {list(shape)}; got {list(tensor.shape)}")
    return None if tensor is None else to_host(tensor).astype(np.float32)
