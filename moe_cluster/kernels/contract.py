"""The one contract for a device's local work, which every kernel implements."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from moe_cluster.formats import Matrix
from moe_cluster.spec import ExpertSpec

NOT_HERE = -1

Leaf = TypeVar("Leaf")


class Routes(NamedTuple):
    """Where each row goes. A slot of -1 is skipped, whatever its gate holds."""

    slots: Int32[Array, "rows K"]
    gates: Float32[Array, "rows K"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Projection(Generic[Leaf]):
    """A matrix with its scales and bias, laid out as one kernel wants them."""

    values: Leaf
    scales: Leaf | None = None
    bias: Leaf | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertWeights(Generic[Leaf]):
    gate: Projection[Leaf]
    up: Projection[Leaf]
    down: Projection[Leaf]


@dataclass(frozen=True, eq=False)
class Expert:
    """One expert on the host, or a range of its width. Biases are float32."""

    gate: Matrix  # [width, hidden]
    up: Matrix  # [width, hidden]
    down: Matrix  # [hidden, width]
    gate_bias: np.ndarray | None = None
    up_bias: np.ndarray | None = None
    down_bias: np.ndarray | None = None

    def part(self, width: slice) -> "Expert":
        """A range of the width, which must start on one of the down projection's scale blocks."""
        gate_bias, up_bias = (None if bias is None else bias[width] for bias in (self.gate_bias, self.up_bias))
        matrices = self.gate.rows(width), self.up.rows(width), self.down.columns(width)
        return Expert(*matrices, gate_bias, up_bias, self.down_bias)

    def padded(self, hidden: int, width: int) -> "Expert":
        """The same function on larger shapes: every activation maps (0, 0) to 0."""

        def pad(bias: np.ndarray | None, size: int) -> np.ndarray | None:
            return None if bias is None else np.pad(bias, (0, size - len(bias)))

        return Expert(
            self.gate.padded(width, hidden),
            self.up.padded(width, hidden),
            self.down.padded(hidden, width),
            pad(self.gate_bias, width),
            pad(self.up_bias, width),
            pad(self.down_bias, hidden),
        )


class Kernel(Protocol):
    """A frozen value, since it is part of the static plan."""

    @property
    def name(self) -> str:
        """What `status` shows."""

    def pack(self, expert: Expert) -> ExpertWeights[np.ndarray]:
        """Lays one expert out for this kernel, once, at load. Quantised weights stay quantised."""

    def experts(
        self, x: Float[Array, "rows H"], routes: Routes, weights: ExpertWeights[Array], spec: ExpertSpec
    ) -> Float[Array, "rows H"]:
        """Each row's gated sum over its slots, in `x`'s dtype. `weights` are packed experts stacked by slot.

        Products accumulate in float32 and the activation is rounded to `x`'s dtype. `spec.width` is the whole
        expert's; the weights may be a range of it, and then the result is a partial sum. A row with no slot
        gives exact zeros, even if it holds NaN, and a row may name one slot more than once.
        """
