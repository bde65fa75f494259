"""A step on a lone CPU device, as one call to the native library on the very buffers that XLA's program reads."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int32, c_int64, c_void_p
from typing import Any

import jax
import numpy as np

from moe_cluster.formats import WeightFormat, round_up
from moe_cluster.kernels.contract import ExpertWeights, LayerWeights, Projection
from moe_cluster.kernels.cpu import native
from moe_cluster.spec import ExpertSpec, LayerSpec, Source

_SMALL = 16 << 10  # bytes, which are quicker to copy than to ask for their address


def _struct(*runs: tuple[Any, str]) -> Any:
    fields = [(name, kind) for kind, names in runs for name in names.split()]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


# These agree with job.h and whole_step.cc.
_Projection = _struct(
    (c_int32, "element scale block inputs panels"),
    (c_int64, "panel_bytes panel_scale_bytes"),
    (c_void_p, "values scales bias zero_points factors order"),
)
_Stack = _struct(
    (_Projection, "gate up down"), (c_int32, "activation gates_on_input integers slots"), (c_float, "alpha limit")
)
_Router = _struct(
    (c_void_p, "weight bias selection_bias shared_gate slot_of_expert"),
    (c_int32, "experts top_k softmax select_first renormalize groups top_groups top2_sum"),
    (c_float, "scale"),
)
_Layer = _struct((_Router, "router"), (_Stack, "routed shared"), (c_int32, "hidden bfloat16 instruction_set threads"))


class WholeStep:
    @staticmethod
    def covers(spec: LayerSpec) -> bool:
        """The rarer forms of a layer are left to XLA's program, which calls the same kernel."""
        rule = spec.routing
        rare_routing = rule.score not in ("softmax", "sigmoid") or rule.logit_cap or rule.zero_experts or rule.by_client
        return not (rare_routing or spec.latent or spec.output_norm or spec.shared_scale != 1)

    def __init__(self, spec: LayerSpec, kernel: native.NativeKernel, weights: LayerWeights[jax.Array]) -> None:
        rule, router = spec.routing, weights.router
        self.spec, self._pairs_buffer = spec, c_int32 * len(weights.experts.up.values)
        self._weights = weights  # The addresses below are good for as long as this holds them.
        tables = router.weight, router.bias, router.selection_bias, router.shared_gate, weights.slot_of_expert
        choice = spec.num_experts, rule.top_k, rule.score == "softmax", rule.select_first, rule.renormalize
        grouping = rule.groups, rule.top_groups, rule.group_score == "top2_sum"
        self._layer = _Layer(
            _Router(*map(_address, tables), *choice, *grouping, rule.scale),
            _stack(kernel, weights.experts, spec.experts, spec.hidden),
            _stack(kernel, weights.shared, spec.shared, spec.hidden) if weights.shared and spec.shared else _Stack(),
            spec.hidden,
            spec.dtype == "bfloat16",
            native.instruction_sets().index(kernel.instruction_set),
            kernel.threads,
        )
        self.address = ctypes.addressof(self._layer)
        self.call = native.library().MoeWholeStep  # see whole_step.cc
        self.call.argtypes, self.call.restype = [c_void_p, ctypes.c_int, *[c_void_p] * 7], ctypes.c_bool

    def run(self, source: Source, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
        """Takes a `Call`'s arrays, and returns y and each slot's pairs. Returns None for a bad value, such as a NaN."""
        x, *routing = (a.tobytes() if a.nbytes <= _SMALL else np.ascontiguousarray(a).ctypes for a in arrays)
        logits, ids, weights = (None, *routing) if source == "topk" else (next(iter(routing), None), None, None)
        like, pairs = arrays[0], self._pairs_buffer()
        small: Any = (ctypes.c_char * like.nbytes)() if like.nbytes <= _SMALL else None
        y: np.ndarray = np.ndarray(like.shape, like.dtype, small)
        done = self.call(
            self.address, len(y), x, logits, ids, weights, y.ctypes if small is None else small, pairs, None
        )
        return (y, np.frombuffer(memoryview(pairs), np.int32)) if done else None


def _address(array: jax.Array | None) -> int | None:
    return None if array is None else int(array.unsafe_buffer_pointer())


def _stack(kernel: native.NativeKernel, weights: ExpertWeights[jax.Array], spec: ExpertSpec, hidden: int) -> Any:
    def projection(packed: Projection[jax.Array] | None, format: WeightFormat, inputs: int) -> Any:
        if packed is None:
            return _Projection()
        slots, _, panels = packed.values.shape[:3]
        sizes = (0 if array is None else array.nbytes // (slots * panels) for array in (packed.values, packed.scales))
        buffers = map(_address, vars(packed).values())
        return _Projection(*native.format_codes(format), format.block or inputs, inputs, panels, *sizes, *buffers)

    hidden, width = round_up(hidden, native.PANEL), weights.up.values.shape[2] * native.PANEL
    formats, activation = spec.formats, spec.activation
    return _Stack(
        projection(weights.gate, formats.gate, hidden),
        projection(weights.up, formats.up, hidden),
        projection(weights.down, formats.down, width),
        native.ACTIVATIONS.index(activation.name),
        spec.gates_on == "input",
        kernel.rounds(spec.used_formats),
        len(weights.up.values),
        activation.alpha,
        activation.limit,
    )
