"""The one contract for a device's local work, which every kernel implements."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from moe_cluster.formats import Matrix, WeightFormat, round_up
from moe_cluster.spec import ExpertSpec
from moe_cluster.weights import Expert, Leaf, RouterWeights

NOT_HERE = -1


class Routes(NamedTuple):
    """Where each row goes. A slot of -1 is skipped, whatever its gate holds."""

    slots: Int32[Array, "rows K"]
    gates: Float32[Array, "rows K"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Projection(Generic[Leaf]):
    """A `Matrix`'s arrays and a bias, laid out as one kernel wants them."""

    values: Leaf
    scales: Leaf | None = None
    bias: Leaf | None = None
    zero_points: Leaf | None = None
    factors: Leaf | None = None
    order: Leaf | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertWeights(Generic[Leaf]):
    gate: Projection[Leaf] | None
    up: Projection[Leaf]
    down: Projection[Leaf]

    @property
    def inward(self) -> tuple[Projection[Leaf], ...]:
        """The projections that read the token."""
        return (self.up,) if self.gate is None else (self.gate, self.up)


def pack_expert(
    expert: Expert, pack: Callable[[Matrix, np.ndarray | None], Projection[np.ndarray]], multiple: int = 1
) -> ExpertWeights[np.ndarray]:
    """Pads both sides of each matrix to `multiple`, and calls `pack` on it and its bias."""
    width, hidden = expert.up.shape
    expert = expert.padded(round_up(hidden, multiple), round_up(width, multiple))
    gate = None if expert.gate is None else pack(expert.gate, expert.gate_bias)
    return ExpertWeights(gate, pack(expert.up, expert.up_bias), pack(expert.down, expert.down_bias))


jax.tree_util.register_dataclass(RouterWeights)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerWeights(Generic[Leaf]):
    router: RouterWeights[Leaf]
    slot_of_expert: Leaf  # data, not part of the program, so that moving an expert never recompiles
    experts: ExpertWeights[Leaf]  # leaves are [slots, width shards, *packed]
    shared: ExpertWeights[Leaf] | None  # leaves are [1, width shards, *packed]
    placement: Leaf | None = None  # [devices, slots of each]; with spare slots, routing goes by this instead


class Kernel(Protocol):
    """A frozen value, since it is part of the static plan."""

    @property
    def name(self) -> str:
        """What `status` shows."""

    def decodes(self, format: WeightFormat) -> bool:
        """Whether it can multiply by weights in this format."""

    def pack(self, expert: Expert) -> ExpertWeights[np.ndarray]:
        """Lays one expert out for this kernel, once, at load. Quantised weights stay quantised.

        Its arrays may be JAX's, and traced: see `layer/stacked.py`.
        """

    def experts(
        self, x: Float[Array, "rows H"], routes: Routes, weights: ExpertWeights[Array], spec: ExpertSpec
    ) -> Float[Array, "rows H"]:
        """Each row's gated sum over its slots, in `x`'s dtype. `weights` are packed experts stacked by slot.

        Products accumulate in float32 and the activation is rounded to `x`'s dtype. `spec.width` is the whole
        expert's; the weights may be a range of it, and then the result is a partial sum. A row with no slot
        gives exact zeros, even if it holds NaN, and a row may name one slot more than once.
        """
