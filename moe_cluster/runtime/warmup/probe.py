"""The start-up probe's right answer, in NumPy: a few tokens through a layer's real weights.

A host works out its own shards' part of it as it loads them, so no weight is read twice.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from moe_cluster.arrays import FLOATS
from moe_cluster.formats import Matrix
from moe_cluster.spec import ExpertSpec, LayerSpec, Routing, Source
from moe_cluster.weights import Expert, LayerReader, RouterWeights
from moe_cluster.wire.fp8 import pack, unpack

TOKENS = 13  # a prime, so that no shard of a bucket repeats another
TOLERANCE = {"float32": 1e-3, "bfloat16": 4e-2}  # of a row's length: well above rounding, far below any fault
_SHARED = -1

Parts = dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]  # (expert, first column): tokens, their outputs


class Probe:
    """A `LayerReader` that passes each expert on, after running the probe's tokens through it."""

    def __init__(self, reader: LayerReader, spec: LayerSpec, fp8: bool = False) -> None:
        self.parts: Parts = {}
        self._reader, self._spec, self._router = reader, spec, reader.router()
        x = np.random.default_rng(0).standard_normal((TOKENS, spec.hidden)).astype(FLOATS[spec.dtype])
        if fp8:  # tokens that FP8 holds exactly, so that the check can be as strict as ever
            x = unpack(pack(x), x.dtype)
        self._x = x.astype(np.float32)
        logits = self._x @ self._router.weight + (0 if self._router.bias is None else self._router.bias)
        self._ids, self._gates = _route(logits, self._router.selection_bias, spec.routing)
        self.inputs: dict[Source, tuple[np.ndarray, ...]] = {
            "router": (x,),
            "logits": (x, logits),
            "topk": (x, self._ids, self._gates),
        }

    def router(self) -> RouterWeights[np.ndarray]:
        return self._router

    def expert(self, index: int, width: slice) -> Expert:
        expert, (tokens, choices) = self._reader.expert(index, width), np.nonzero(self._ids == index)
        if len(tokens):
            y = _apply(expert, self._spec.experts, self._x[tokens], self._gates[tokens, choices, None], width)
            self.parts[index, width.start] = tokens, y
        return expert

    def shared(self, width: slice) -> Expert:
        assert self._spec.shared
        expert, gate = self._reader.shared(width), self._router.shared_gate
        gates = np.ones((TOKENS, 1)) if gate is None else _sigmoid(self._x @ gate)
        self.parts[_SHARED, width.start] = np.arange(TOKENS), _apply(expert, self._spec.shared, self._x, gates, width)
        return expert


@dataclass(frozen=True, eq=False)
class Expected:
    routed: np.ndarray  # [TOKENS, hidden]
    whole: np.ndarray

    @classmethod
    def of(cls, parts_by_host: Iterable[Parts]) -> "Expected":
        """Devices that hold the same shard report the same part, which counts once."""
        parts = {key: part for parts in parts_by_host for key, part in parts.items()}
        routed, whole = np.zeros((2, TOKENS, next(iter(parts.values()))[1].shape[1]))
        for (expert, _), (tokens, y) in parts.items():
            whole[tokens] += y
            if expert != _SHARED:
                routed[tokens] += y
        return cls(routed, whole)

    def error(self, source: Source, tokens: np.ndarray, y: np.ndarray) -> float:
        """The worst of `y`'s rows, relative to the right row's length."""
        right = (self.whole if source == "router" else self.routed).astype(np.float32)[tokens]
        errors = np.linalg.norm(y.astype(np.float32) - right, axis=1) / (np.linalg.norm(right, axis=1) + 1e-30)
        return float(np.nan_to_num(errors, nan=math.inf).max(initial=0))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(x / 2)


def _route(logits: np.ndarray, bias: np.ndarray | None, rule: Routing) -> tuple[np.ndarray, np.ndarray]:
    def score(values: np.ndarray) -> np.ndarray:
        if rule.score == "sigmoid":
            return np.exp(-np.logaddexp(0, -values))
        powers = np.exp(values - values.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)

    scores = logits.astype(np.float64) if rule.select_first else score(logits.astype(np.float64))
    merit = (scores + (0 if bias is None else bias)).reshape(len(logits), rule.groups, -1)
    of_groups = np.sort(merit)[..., -2 if rule.group_score == "top2_sum" else -1 :].sum(axis=-1)
    np.put_along_axis(merit, np.argsort(-of_groups, kind="stable")[:, rule.top_groups :, None], -np.inf, axis=1)
    ids = np.argsort(-merit.reshape(logits.shape), kind="stable")[:, : rule.top_k]
    gates = np.take_along_axis(scores, ids, axis=1)
    gates = score(gates) if rule.select_first else gates
    gates = gates / (gates.sum(axis=1, keepdims=True) + 1e-20) if rule.renormalize else gates
    return ids.astype(np.int32), (gates * rule.scale).astype(np.float32)


def _multiply(x: np.ndarray, matrix: Matrix) -> np.ndarray:
    """A few rows at a time: decoded whole, the experts being read would take several times their stored size."""
    parts = (matrix.rows(slice(start, start + 64)) for start in range(0, matrix.shape[0], 64))
    return np.concatenate([np.einsum("ti,oi->to", x, part.decode()) for part in parts], axis=1)


def _apply(expert: Expert, spec: ExpertSpec, x: np.ndarray, gates: np.ndarray, width: slice) -> np.ndarray:
    x = (x * gates if spec.gates_on == "input" else x).astype(np.float32)
    gate = _multiply(x, expert.gate) + (0 if expert.gate_bias is None else expert.gate_bias)
    up = _multiply(x, expert.up) + (0 if expert.up_bias is None else expert.up_bias)
    name, alpha, limit = spec.activation.name, spec.activation.alpha, spec.activation.limit
    if name == "swigluoai":
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit) + 1
    if name == "gelu":
        opening = 0.5 + 0.5 * np.vectorize(math.erf)(gate / math.sqrt(2))
    elif name == "gelu_tanh":
        opening = _sigmoid(math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3))
    else:
        opening = _sigmoid(gate * (alpha if name == "swigluoai" else 1))
    y = _multiply((gate * opening * up).astype(np.float32), expert.down)
    y += expert.down_bias if expert.down_bias is not None and width.start == 0 else 0
    return y if spec.gates_on == "input" else y * gates
