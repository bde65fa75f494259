"""A layer's weights in a host's memory, and the interface that they are read through. None of it needs JAX."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from moe_cluster.errors import ConfigError
from moe_cluster.formats import STORAGE, Matrix, zero_padded
from moe_cluster.spec import LayerSpec

Leaf = TypeVar("Leaf")  # a NumPy array, a JAX array, or the shape of one


@dataclass(frozen=True, eq=False)
class Expert:
    """One expert on the host, or a range of its width. Biases are float32."""

    gate: Matrix | None  # [width, hidden]
    up: Matrix  # [width, hidden]
    down: Matrix  # [hidden, width]
    gate_bias: np.ndarray | None = None
    up_bias: np.ndarray | None = None
    down_bias: np.ndarray | None = None

    def part(self, width: slice) -> "Expert":
        """A range of the width, which must start on one of the down projection's scale blocks."""
        gate_bias, up_bias = (None if bias is None else bias[width] for bias in (self.gate_bias, self.up_bias))
        matrices = self.gate and self.gate.rows(width), self.up.rows(width), self.down.columns(width)
        return Expert(*matrices, gate_bias, up_bias, self.down_bias)

    def padded(self, hidden: int, width: int) -> "Expert":
        """The same function on larger shapes: every activation maps (0, 0) to 0."""

        def pad(bias: np.ndarray | None, size: int) -> np.ndarray | None:
            return None if bias is None else zero_padded(bias, (size,))

        return Expert(
            self.gate and self.gate.padded(width, hidden),
            self.up.padded(width, hidden),
            self.down.padded(hidden, width),
            pad(self.gate_bias, width),
            pad(self.up_bias, width),
            pad(self.down_bias, hidden),
        )


@dataclass(frozen=True)
class RouterWeights(Generic[Leaf]):
    """All of a block but its experts: the same on every device. See `router_arrays`."""

    weight: Leaf  # [hidden, experts]
    bias: Leaf | None = None  # [experts]
    selection_bias: Leaf | None = None  # [experts]
    shared_gate: Leaf | None = None  # [hidden, 1]
    # These two have their outputs first. The other way round, XLA takes three times as long for a few rows on a CPU.
    latent_in: Leaf | None = None  # [latent, hidden]
    latent_out: Leaf | None = None  # [hidden, latent]
    latent_norm: Leaf | None = None  # [latent]
    output_norm: Leaf | None = None  # [experts or 1, hidden]


def router_arrays(spec: LayerSpec) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    """The shape and dtype of each of the `RouterWeights` that a layer has."""
    hidden, inner, outputs, norm = spec.hidden, spec.expert_hidden, spec.router_outputs, spec.output_norm
    possible: dict[str, tuple[object, tuple[int, ...], str]] = {
        "weight": (True, (hidden, outputs), "float32"),
        "bias": (spec.routing.router_bias, (outputs,), "float32"),
        "selection_bias": (spec.routing.selection_bias, (outputs,), "float32"),
        "shared_gate": (spec.shared_gate, (hidden, 1), "float32"),
        "latent_in": (spec.latent, (inner, hidden), spec.dtype),
        "latent_norm": (spec.latent and spec.latent.norm_epsilon, (inner,), "float32"),
        "latent_out": (spec.latent, (hidden, inner), spec.dtype),
        "output_norm": (norm, (1 if norm and norm.scale_first else spec.num_experts, hidden), "float32"),
    }
    return {name: (shape, STORAGE[dtype]) for name, (present, shape, dtype) in possible.items() if present}


class LayerReader(Protocol):
    """Where a layer's weights come from. Its methods are called from several threads."""

    def router(self) -> RouterWeights[np.ndarray]: ...

    def expert(self, index: int, width: slice) -> Expert:
        """A range of one routed expert's width."""

    def shared(self, width: slice) -> Expert: ...


@dataclass(frozen=True, eq=False)
class HostLayer:
    """A `LayerReader` over arrays in memory."""

    router_weights: RouterWeights[np.ndarray]
    experts: Sequence[Expert]
    shared_expert: Expert | None = None

    def router(self) -> RouterWeights[np.ndarray]:
        return self.router_weights

    def expert(self, index: int, width: slice) -> Expert:
        return self.experts[index].part(width)

    def shared(self, width: slice) -> Expert:
        if self.shared_expert is None:
            raise ConfigError("the layer's spec has a shared expert, but its weights have none")
        return self.shared_expert.part(width)
