"""The start-up probe's right answer, in NumPy: a few tokens through a layer's real weights.

A host works out its own shards' part of it as it loads them, so no weight is read twice.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moe_cluster.arrays import FLOATS
from moe_cluster.formats import Matrix
from moe_cluster.spec import Activation, ExpertSpec, LayerSpec, Routing, Source
from moe_cluster.weights import Expert, LayerReader, RouterWeights
from moe_cluster.wire.fp8 import pack, unpack

TOKENS = 13  # a prime, so that no shard of a bucket repeats another
# Of a row's length, by what rows are rounded to. Each is well above that rounding, and below a lost expert or shard.
TOLERANCE = {"float32": 1e-3, "bfloat16": 4e-2, "int8": 6e-2, "fp8": 12e-2}
_SHARED, _ZERO_EXPERTS = -1, -2  # in place of an expert's id


class Norm(NamedTuple):
    """The parts with one `group` are summed, then divided by the root mean square of their summed `values`."""

    group: int
    values: np.ndarray
    epsilon: float


class Contribution(NamedTuple):
    tokens: np.ndarray
    y: np.ndarray
    norm: Norm | None = None
    latent: np.ndarray | None = None  # `y` before it leaves a latent space


Contributions = dict[tuple[int, int], Contribution]  # by expert and first column


class Probe:
    """A `LayerReader` that passes each expert on, after running the probe's tokens through it."""

    def __init__(self, reader: LayerReader, spec: LayerSpec, fp8: bool = False) -> None:
        self.parts: Contributions = {}
        self._reader, self._spec, self._router = reader, spec, reader.router()
        x = np.random.default_rng(0).standard_normal((TOKENS, spec.hidden)).astype(FLOATS[spec.dtype])
        if fp8:  # tokens that FP8 holds exactly, so that the check can be as strict as ever
            x = unpack(pack(x), x.dtype)
        self._x = x.astype(np.float32)
        logits = self._x @ self._router.weight + (0 if self._router.bias is None else self._router.bias)
        if spec.routing.by_client:  # The layer may have no router, so any routes will do.
            logits = np.random.default_rng(1).standard_normal(logits.shape, np.float32)
        self._ids, self._gates = _route(logits, self._router.selection_bias, spec.routing)
        latent_in = self._router.latent_in
        rows = x if latent_in is None else _multiply(self._x, Matrix.of(latent_in)).astype(x.dtype)
        self._rows = rows.astype(np.float32)  # as the routed experts see them
        self.inputs: dict[Source, tuple[np.ndarray, ...]] = {"topk": (rows, self._ids, self._gates)}
        if not spec.routing.by_client:
            self.inputs |= {"router": (x,), "logits": (x, logits)}
        if spec.routing.zero_experts:
            weights = (self._gates * (self._ids >= spec.num_experts)).sum(axis=1, keepdims=True)
            self.parts[_ZERO_EXPERTS, 0] = Contribution(np.arange(TOKENS), weights * self._x)

    def router(self) -> RouterWeights[np.ndarray]:
        return self._router

    def expert(self, index: int, width: slice) -> Expert:
        expert, (tokens, choices) = self._reader.expert(index, width), np.nonzero(self._ids == index)
        if len(tokens):
            gates = self._gates[tokens, choices, None]
            self.parts[index, width.start] = self._part(expert, index, tokens, gates, width)
        return expert

    def _part(self, expert: Expert, index: int, tokens: np.ndarray, gates: np.ndarray, width: slice) -> Contribution:
        spec, router = self._spec, self._router
        y = _apply(expert, spec.experts, self._rows[tokens], np.ones_like(gates) if spec.output_norm else gates, width)
        if spec.output_norm and router.output_norm is not None:
            first = spec.output_norm.scale_first
            scaled = y * (1 + router.output_norm[0] if first else router.output_norm[index])
            return Contribution(tokens, scaled * gates, Norm(index, scaled if first else y, spec.output_norm.epsilon))
        if spec.latent is None or router.latent_out is None:
            return Contribution(tokens, y)
        scaled = y if router.latent_norm is None else y * router.latent_norm
        norm = None if router.latent_norm is None else Norm(0, y, spec.latent.norm_epsilon)
        return Contribution(tokens, _multiply(scaled, Matrix.of(router.latent_out)), norm, y)

    def shared(self, width: slice) -> Expert:
        assert self._spec.shared
        expert, gate = self._reader.shared(width), self._router.shared_gate
        gates = np.ones((TOKENS, 1)) if gate is None else _sigmoid(self._x @ gate)
        y = _apply(expert, self._spec.shared, self._x, gates * self._spec.shared_scale, width)
        self.parts[_SHARED, width.start] = Contribution(np.arange(TOKENS), y)
        return expert


@dataclass(frozen=True, eq=False)
class Expected:
    routed: np.ndarray  # [TOKENS, hidden]
    whole: np.ndarray
    latent: np.ndarray | None = None  # [TOKENS, latent]: the answer to ids and weights, if there is a latent space

    @classmethod
    def of(cls, parts_by_host: Iterable[Contributions]) -> "Expected":
        """Devices that hold the same shard report the same part, which counts once."""
        parts = {key: part for parts in parts_by_host for key, part in parts.items()}
        routed, whole = np.zeros((2, TOKENS, next(iter(parts.values()))[1].shape[1]))
        sums: dict[int, np.ndarray] = {}
        latent = None
        for tokens, _, norm, inner in parts.values():
            if inner is not None:
                latent = np.zeros((TOKENS, inner.shape[1])) if latent is None else latent
                latent[tokens] += inner
            if norm:
                sums.setdefault(norm.group, np.zeros((TOKENS, norm.values.shape[1])))[tokens] += norm.values
        for (expert, _), (tokens, y, norm, _) in parts.items():
            if norm:
                y = y / np.sqrt((sums[norm.group][tokens] ** 2).mean(axis=1, keepdims=True) + norm.epsilon)
            whole[tokens] += y
            if expert != _SHARED:
                routed[tokens] += y
        return cls(routed, whole, latent)

    def error(self, source: Source, tokens: np.ndarray, y: np.ndarray) -> float:
        """The worst of `y`'s rows, relative to the right row's length."""
        answers = {
            "router": self.whole,
            "logits": self.routed,
            "topk": self.routed if self.latent is None else self.latent,
        }
        right = answers[source].astype(np.float32)[tokens]
        errors = np.linalg.norm(y.astype(np.float32) - right, axis=1) / (np.linalg.norm(right, axis=1) + 1e-30)
        return float(np.nan_to_num(errors, nan=math.inf).max(initial=0))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(x / 2)


def _route(logits: np.ndarray, bias: np.ndarray | None, rule: Routing) -> tuple[np.ndarray, np.ndarray]:
    def score(values: np.ndarray) -> np.ndarray:
        if rule.score == "sigmoid":
            return np.exp(-np.logaddexp(0, -values))
        if rule.score == "sqrtsoftplus":
            return np.sqrt(np.logaddexp(0, values))
        powers = np.exp(values - values.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)

    logits = logits.astype(np.float64)
    logits = rule.logit_cap * np.tanh(logits / rule.logit_cap) if rule.logit_cap else logits
    scores = logits if rule.select_first else score(logits)
    merit = (scores + (0 if bias is None else bias)).reshape(len(logits), rule.groups, -1)
    of_groups = np.sort(merit)[..., -2 if rule.group_score == "top2_sum" else -1 :].sum(axis=-1)
    np.put_along_axis(merit, np.argsort(-of_groups, kind="stable")[:, rule.top_groups :, None], -np.inf, axis=1)
    ids = np.argsort(-merit.reshape(logits.shape), kind="stable")[:, : rule.top_k]
    gates = np.take_along_axis(scores, ids, axis=1)
    gates = score(gates) if rule.select_first else gates
    for k in range(rule.top_k if rule.score == "sparsemixer" else 0):
        own = np.take_along_axis(logits, ids[:, k : k + 1], axis=1)
        near = np.where(own - logits > 2 * rule.jitter * np.maximum(np.abs(logits), own), -np.inf, logits)
        np.put_along_axis(near, ids[:, :k], -np.inf, axis=1)
        gates[:, k] = score(near).max(axis=1)
    gates = gates / (gates.sum(axis=1, keepdims=True) + 1e-20) if rule.renormalize else gates
    return ids.astype(np.int32), (gates * rule.scale).astype(np.float32)


def _multiply(x: np.ndarray, matrix: Matrix) -> np.ndarray:
    """A few rows at a time: decoded whole, the experts being read would take several times their stored size."""
    parts = (matrix.rows(slice(start, start + 64)) for start in range(0, matrix.shape[0], 64))
    return np.concatenate([np.einsum("ti,oi->to", x, part.decode()) for part in parts], axis=1)


def _activate(gate: np.ndarray, up: np.ndarray, activation: Activation) -> np.ndarray:
    name, alpha, limit = activation.name, activation.alpha, activation.limit
    if name in ("swigluoai", "clamp_silu"):
        gate = np.minimum(gate, limit)
    if name in ("swigluoai", "clamp_silu", "silu_clamp"):
        up = np.clip(up, -limit, limit) + (name == "swigluoai")
    if name == "gelu":
        return gate * (0.5 + 0.5 * np.vectorize(math.erf)(gate / math.sqrt(2))) * up
    if name == "gelu_tanh":
        return gate * _sigmoid(math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)) * up
    if name == "relu2":
        return np.maximum(gate, 0) ** 2 * up
    if name == "softcap":
        return alpha * np.tanh(gate / alpha) * _sigmoid(gate) * limit * np.tanh(up / limit)
    opened = gate * _sigmoid(gate * (alpha if name == "swigluoai" else 1))
    return (np.minimum(opened, limit) if name == "silu_clamp" else opened) * up


def _apply(expert: Expert, spec: ExpertSpec, x: np.ndarray, gates: np.ndarray, width: slice) -> np.ndarray:
    x = (x * gates if spec.gates_on == "input" else x).astype(np.float32)
    up = _multiply(x, expert.up) + (0 if expert.up_bias is None else expert.up_bias)
    if expert.gate is None:
        gate, up = up, np.ones_like(up)
    else:
        gate = _multiply(x, expert.gate) + (0 if expert.gate_bias is None else expert.gate_bias)
    y = _multiply(_activate(gate, up, spec.activation).astype(np.float32), expert.down)
    y += expert.down_bias if expert.down_bias is not None and width.start == 0 else 0
    return y if spec.gates_on == "input" else y * gates
