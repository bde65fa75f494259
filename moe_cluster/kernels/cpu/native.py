"""Loads the compiled library, packs weights for it, and calls it from JAX."""

import ctypes
import functools
import importlib.util
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from moe_cluster.errors import ConfigError
from moe_cluster.formats import Matrix, WeightFormat, brief_repr, quiet
from moe_cluster.kernels.contract import ExpertWeights, Projection, Routes, pack_expert
from moe_cluster.planning.rounding import why_not_on_cpu
from moe_cluster.spec import Activations, ExpertSpec, Routing
from moe_cluster.weights import Expert

NOT_BUILT = "the native CPU kernel was not built (install a C++ compiler, then reinstall moe-cluster)"

# These four agree with job.h.
PANEL = 64
ELEMENTS = ("float32", "float16", "bfloat16", "fp8", "int8", "mxfp4", "int4", "nvfp4")
SCALES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "uint8")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swigluoai", "relu2", "clamp_silu", "silu_clamp", "softcap")
SCORES = ("sigmoid", "softmax", "sqrtsoftplus")  # as in experts.h

_STEP_BITS = {"float16": 16, "fp8": 16}  # of one output that lie together, where formats.h does not take 32
SHARED_GATE = Routing(1, "sigmoid")  # A shared expert's gate is the score of a router with one output.

_TARGET, _ROUTING_TARGET = "moe_cluster_experts", "moe_cluster_routing"
_INTERFACE = 5  # as in custom_call.cc


@functools.cache
def _library() -> ctypes.CDLL | None:
    found = importlib.util.find_spec("moe_cluster.kernels.cpu._experts")
    if found is None or found.origin is None:
        return None
    built = ctypes.CDLL(found.origin)
    if not hasattr(built, "MoeInterface") or built.MoeInterface() != _INTERFACE:
        raise ConfigError(f"{found.origin} was built from other sources; run `python setup.py build_ext --inplace`")
    built.MoeInstructionSet.restype = ctypes.c_char_p
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(built.MoeExperts), platform="cpu")
    jax.ffi.register_ffi_target(_ROUTING_TARGET, jax.ffi.pycapsule(built.MoeRouting), platform="cpu")
    return built


def is_built() -> bool:
    return _library() is not None


def library() -> ctypes.CDLL:
    if (built := _library()) is None:
        raise ConfigError(NOT_BUILT)
    return built


def instruction_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""
    return [name.decode() for name in itertools.takewhile(bool, map(library().MoeInstructionSet, itertools.count()))]


@dataclass(frozen=True)
class NativeKernel:
    instruction_set: str
    threads: int
    activations: Activations | None = quiet(None)

    __repr__ = brief_repr

    def __post_init__(self) -> None:
        if self.instruction_set not in instruction_sets():
            raise ConfigError(f"this CPU cannot run {self.instruction_set!r}; it has {', '.join(instruction_sets())}")

    @property
    def name(self) -> str:
        return f"cpu:{self.instruction_set}" + (f" with {self.activations} activations" if self.activations else "")

    def rounds(self, formats: Iterable[WeightFormat]) -> bool:
        """Whether experts in these formats are multiplied in integers. A float shared expert stays exact."""
        return self.activations is not None and not why_not_on_cpu(self.activations, formats)

    def decodes(self, format: WeightFormat) -> bool:
        return True

    def pack(self, expert: Expert) -> ExpertWeights[np.ndarray]:
        return pack_expert(expert, _panels, PANEL)

    def experts(
        self, x: Float[Array, "rows H"], routes: Routes, weights: ExpertWeights[Array], spec: ExpertSpec
    ) -> Float[Array, "rows H"]:
        absent = jnp.zeros(0)
        projections = (weights.gate or Projection(absent), weights.up, weights.down)
        buffers = [absent if array is None else array for p in projections for array in vars(p).values()]
        formats = (spec.formats.gate, spec.formats.up, spec.formats.down)
        return jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct(x.shape, x.dtype), vmap_method="sequential")(
            x,
            *routes,
            *buffers,
            formats=np.array([(*format_codes(f), f.block or 0) for f in formats], np.int32).reshape(-1),
            activation=np.int32(ACTIVATIONS.index(spec.activation.name)),
            alpha=np.float32(spec.activation.alpha),
            limit=np.float32(spec.activation.limit),
            gates_on_input=spec.gates_on == "input",
            integers=self.rounds(spec.used_formats),
            instruction_set=self.instruction_set,
            threads=np.int32(self.threads),
        )

    def route(
        self,
        x: Float[Array, "rows N"],
        rule: Routing,
        weight: Array | None,
        bias: Array | None = None,
        selection_bias: Array | None = None,
    ) -> tuple[Int32[Array, "rows K"], Float32[Array, "rows K"]]:
        """Ids and gates, to the bit as a whole step finds them. Without a `weight`, `x` is float32 logits."""
        results = [jax.ShapeDtypeStruct((len(x), rule.top_k), dtype) for dtype in (jnp.int32, jnp.float32)]
        ids, gates = jax.ffi.ffi_call(_ROUTING_TARGET, results, vmap_method="sequential")(
            x,
            *(jnp.zeros(0) if array is None else array for array in (weight, bias, selection_bias)),
            rule=np.array(rule_words(rule, (x if weight is None else weight).shape[1]), np.int32),
            instruction_set=self.instruction_set,
            threads=np.int32(self.threads),
        )
        return ids, gates


def can_route(rule: Routing) -> bool:
    return rule.score in SCORES and not (rule.logit_cap or rule.zero_experts or rule.by_client)


def rule_words(rule: Routing, experts: int) -> tuple[int, ...]:
    """A `Rule` of experts.h."""
    score = SCORES.index(rule.score) if can_route(rule) else -1
    choice = experts, rule.top_k, score, rule.select_first, rule.renormalize
    grouping = rule.groups, rule.top_groups, rule.group_score == "top2_sum"
    return *choice, *grouping, np.float32(rule.scale).view(np.int32).item()


def format_codes(format: WeightFormat) -> tuple[int, int]:
    """Its element and its kind of scale, as job.h numbers them."""
    return ELEMENTS.index(format.element), SCALES.index(format.scale_dtype.name)


def _panels(matrix: Matrix, bias: np.ndarray | None) -> Projection[np.ndarray]:
    """Runs of 64 outputs, each in the order of its inputs. Most formats move as whole 32-bit words."""

    def by_panel(array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, PANEL, array.shape[1]).transpose(0, 2, 1)

    values = matrix.values.ravel().reshape(matrix.values.shape)  # contiguous, for the view below
    element = matrix.format.element
    items = values.view(f"uint{8 if (matrix.format.block or 0) % 8 else _STEP_BITS.get(element, 32)}")
    if matrix.format.per_item == 2:  # as formats.h reads them
        items = items ^ np.uint32(0x88888888) if element == "int4" else items
        items = _spread_nibbles(items) | _spread_nibbles(items >> 16) << 4
    scales = matrix.scales
    if scales is not None and scales.itemsize < 4:  # as integers, which XLA leaves alone
        scales = scales.view(f"uint{8 * scales.itemsize}")
    scales, zero_points = (None if grid is None else by_panel(grid) for grid in (scales, matrix.zero_points))
    return Projection(by_panel(items), scales, bias, zero_points, matrix.factors, matrix.order)


def _spread_nibbles(words: np.ndarray) -> np.ndarray:
    """Those of the lower half, one to a byte."""
    pairs = (words & 0xFF) | (words & 0xFF00) << 8
    return (pairs | pairs << 4) & 0x0F0F0F0F
