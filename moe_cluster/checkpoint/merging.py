"""Reads a checkpoint's tensors with an adapter merged in, so that nothing downstream need know of the adapter."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from moe_cluster.checkpoint.stamps import Stamp
from moe_cluster.checkpoint.tensors import Range, Tensor, Tensors

_ALL = slice(None)


@dataclass(frozen=True)
class LowRank:
    """`scale * B @ A`. A pair for a stack of experts holds them all: one after another in A, and so in B or else
    alternating.
    """

    a: Tensor  # [experts * rank, inputs]
    b: Tensor  # [outputs, rank * experts]
    scale: float
    experts: int = 1
    flipped: bool = False  # The product is [inputs, outputs].
    b_by_expert: bool = False  # Each expert's columns of B lie together.


@dataclass(frozen=True)
class Term:
    """Some outputs of one expert's product, and the outputs of a stored matrix that they are added to."""

    pair: LowRank
    taken: slice = field(default_factory=lambda: _ALL)
    placed: slice = field(default_factory=lambda: _ALL)
    expert: int = 0
    transposed: bool = False  # The stored matrix is [inputs, outputs].


@dataclass(frozen=True)
class Changes:
    """What an adapter does to one layer, by the names of the checkpoint's tensors."""

    terms: dict[tuple[str, int], list[Term]] = field(default_factory=lambda: defaultdict(list))  # and index in a stack
    replacements: dict[str, Tensor] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.terms or self.replacements)


class MergedTensors(Tensors):
    """A changed tensor is read as float32. Its values are the same on every machine, whatever part is read."""

    def __init__(self, base: Tensors, adapter: Tensors, changes: Changes) -> None:
        vars(self).update(vars(base))
        self._base, self._adapter, self._changes = base, adapter, changes
        self._stacked: dict[tuple[str, Stamp], np.ndarray] = {}
        self._reading = threading.Lock()

    @contextmanager
    def fetching(self, ranges: Iterable[Range]) -> Iterator[None]:
        with self._base.fetching(ranges):
            yield

    def read(self, tensor: Tensor, shape: tuple[int, int, int], part: tuple[int, slice, slice]) -> np.ndarray:
        stored = self._base.read(tensor, shape, part)
        replacement, terms = (
            self._changes.replacements.get(tensor.name),
            self._changes.terms.get((tensor.name, part[0])),
        )
        if not replacement and not terms:
            return stored
        merged = self._adapter.read(replacement, shape, part) if replacement else stored
        merged = merged.astype(np.float32)
        with np.errstate(all="ignore"):  # A NaN is reported below.
            for term in terms or ():
                left, right = self._factors(term, shape[1:])
                merged += term.pair.scale * _exact_product(left[part[1]], right[:, part[2]])
        largest = float(ml_dtypes.finfo(stored.dtype).max)
        if not (-largest <= merged.min() and merged.max() <= largest):
            culprit = terms[0].pair.b if terms else self._changes.replacements[tensor.name]
            raise self._adapter.error(culprit, f"puts a NaN or an infinity in {tensor.name}; use an earlier checkpoint")
        return merged

    def _factors(self, term: Term, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """`[rows, rank]` and `[rank, columns]` of the matrix as it is stored."""
        pair = term.pair
        a = self._adapter.read(
            pair.a, (pair.experts, pair.a.shape[0] // pair.experts, pair.a.shape[1]), (term.expert, _ALL, _ALL)
        )
        own = slice(term.expert * len(a), (term.expert + 1) * len(a))
        b = self._read_b(pair)[:, own if pair.b_by_expert else slice(term.expert, None, pair.experts)]
        outputs, inputs = (a.T, b.T) if pair.flipped else (b, a)
        left = np.zeros((shape[term.transposed], len(inputs)))
        left[term.placed] = outputs[term.taken]
        right = inputs.astype(np.float64)
        return (right.T, left.T) if term.transposed else (left, right)

    def _read_b(self, pair: LowRank) -> np.ndarray:
        """A stack's is kept, since every expert needs some of each row. It is read again if its file has changed."""

        def read() -> np.ndarray:
            return self._adapter.read(pair.b, (1, pair.b.shape[0], math.prod(pair.b.shape[1:])), (0, _ALL, _ALL))

        if pair.experts == 1:
            return read()
        key = pair.b.name, self._adapter.store.stamp(pair.b.file)
        with self._reading:
            if key not in self._stacked:
                self._stacked[key] = read()
            return self._stacked[key]


def _exact_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The factors are first rounded so that no sum needs more bits than a float64 has: to 24 bits, at rank 32.

    BLAS may then add in any order. Otherwise two hosts would differ in a bit now and then, and so in their digests.
    """
    bits = (53 - (len(right) - 1).bit_length()) // 2

    def on_a_grid(factor: np.ndarray, axis: int) -> np.ndarray:
        step = np.ldexp(1.0, np.frexp(np.abs(factor).max(axis, keepdims=True))[1] - bits)
        return np.rint(factor / step) * step

    return on_a_grid(left, 1) @ on_a_grid(right, 0) + 0.0  # This makes every zero positive.
