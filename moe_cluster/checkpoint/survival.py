"""How much of an adapter is left once its sums have been rounded to the format that is served."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from moe_cluster.checkpoint.merging import Changes
from moe_cluster.checkpoint.readers import CheckpointReader
from moe_cluster.formats import WeightFormat
from moe_cluster.spec import Formats

_LAYERS = 4  # in each of which one expert is looked at
_WIDTH = 128  # of that expert
_EXACT = Formats(*[WeightFormat("float32")] * 3)


def surviving_share(layers: Iterable[tuple[CheckpointReader, CheckpointReader, Changes]]) -> float | None:
    """The served change along the true one, over the true one's length. None if the sample has no change.

    Each layer has a reader without the adapter, and one with it.
    """
    along = whole = 0.0
    for plain, merged, changes in itertools.islice(layers, _LAYERS):
        touched = (
            number
            for number, expert in enumerate(plain.stored.experts)
            if any((tensor.name, expert.index) in changes.terms for tensor in expert.tensors)
        )
        for number in itertools.islice(touched, 1):
            exact = replace(plain.spec, experts=replace(plain.spec.experts, formats=_EXACT))
            served = _values(merged, number) - _values(plain, number)
            true = _values(replace(merged, spec=exact), number) - _values(replace(plain, spec=exact), number)
            along += float(served @ true)
            whole += float(true @ true)
    return along / whole if whole else None


def _values(reader: CheckpointReader, number: int) -> np.ndarray:
    expert = reader.expert(number, slice(0, min(_WIDTH, reader.spec.experts.width)))
    matrices = filter(None, (expert.gate, expert.up, expert.down))
    return np.concatenate([matrix.decode().ravel() for matrix in matrices], dtype=np.float64)
