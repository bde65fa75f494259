"""A step on this process's CPU devices, as one native call on the very buffers that XLA's program reads."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int32, c_int64, c_void_p
from typing import Any

import jax
import numpy as np

from moe_cluster.formats import WeightFormat, round_up
from moe_cluster.kernels.contract import ExpertWeights, LayerWeights, Projection
from moe_cluster.kernels.cpu import native
from moe_cluster.spec import SOURCES, ExpertSpec, LayerSpec, Source

_SMALL = 16 << 10  # bytes, which are quicker to copy than to ask for their address


def _struct(*runs: tuple[Any, str]) -> Any:
    fields = [(name, kind) for kind, names in runs for name in names.split()]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


# These agree with job.h, experts.h and whole_step.cc.
_Projection = _struct(
    (c_int32, "element scale block inputs panels"),
    (c_int64, "panel_bytes panel_scale_bytes"),
    (c_void_p, "values scales bias zero_points factors order"),
)
_Part = _struct((_Projection, "gate up down"), (c_int32, "first_slot slots"))
_Stack = _struct(
    (ctypes.POINTER(_Part), "parts"), (c_int32, "count activation gates_on_input integers"), (c_float, "alpha limit")
)
_Router = _struct((c_void_p, "weight bias selection_bias"), (c_int32 * 9, "rule"))
_Layer = _struct(
    (_Router, "router shared_gate"),
    (c_void_p, "slot_of_expert"),
    (_Stack, "routed shared"),
    (c_int32, "hidden bfloat16 instruction_set threads"),
)


class WholeStep:
    @staticmethod
    def sources_for(spec: LayerSpec) -> tuple[Source, ...]:
        """The other calls are left to XLA's program, which has the same kernel. Engines bring their own routes."""
        if spec.output_norm or spec.routing.zero_experts:
            return ()
        is_plain = native.can_route(spec.routing) and not spec.latent and spec.shared_scale == 1
        return SOURCES if is_plain else ("topk",)

    def __init__(self, spec: LayerSpec, kernel: native.NativeKernel, weights: LayerWeights[jax.Array]) -> None:
        router = weights.router
        self.spec, self._pairs_buffer = spec, c_int32 * len(weights.experts.up.values)
        self.sources, self.hidden = self.sources_for(spec), spec.expert_hidden
        self._weights = weights  # The addresses below are good for as long as this holds them.
        tables = map(_address, (router.weight, router.bias, router.selection_bias))
        self._layer = _Layer(
            _Router(*tables, native.rule_words(spec.routing, spec.num_experts)),
            _Router(_address(router.shared_gate), None, None, native.rule_words(native.SHARED_GATE, 1)),
            _address(weights.slot_of_expert),
            _stack(kernel, weights.experts, spec.experts, self.hidden),
            _stack(kernel, weights.shared, spec.shared, spec.hidden) if weights.shared and spec.shared else _Stack(),
            self.hidden,
            spec.dtype == "bfloat16",
            native.instruction_sets().index(kernel.instruction_set),
            kernel.threads,
        )
        self.address = ctypes.addressof(self._layer)
        self.call = native.library().MoeWholeStep  # see whole_step.cc
        self.call.argtypes, self.call.restype = [c_void_p, ctypes.c_int, *[c_void_p] * 7], ctypes.c_bool

    def run(self, source: Source, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
        """Takes a `Call`'s arrays, and returns y and each slot's pairs. Returns None for a bad value, such as a NaN."""
        assert source in self.sources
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
    return None if array is None else int(array.addressable_data(0).unsafe_buffer_pointer())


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
    parts = []
    for place, shard in enumerate(weights.up.values.addressable_shards):
        if shard.replica_id == 0:
            own = jax.tree.map(lambda array, place=place: array.addressable_data(place), weights)
            inward = projection(own.gate, formats.gate, hidden), projection(own.up, formats.up, hidden)
            down = projection(own.down, formats.down, width)
            parts.append(_Part(*inward, down, shard.index[0].start or 0, len(own.up.values)))
    return _Stack(
        (_Part * len(parts))(*parts),
        len(parts),
        native.ACTIVATIONS.index(activation.name),
        spec.gates_on == "input",
        kernel.rounds(spec.used_formats),
        activation.alpha,
        activation.limit,
    )
