"""A sample of every matrix of a layer, as it is stored. It tells checkpoints apart without reading their experts.

Exports keep these in `expert_digests.json`, so what is sampled and how it is hashed must never change.
"""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from moe_cluster.checkpoint.layout import StoredExpert
from moe_cluster.checkpoint.matrices import StoredMatrix
from moe_cluster.checkpoint.readers import CheckpointReader
from moe_cluster.formats import WeightFormat
from moe_cluster.spec import ExpertSpec

# Of each matrix. A change to 1% of a matrix's values, chosen at random, escapes with a chance of 1e-9.
SAMPLED_VALUES = 2048
_LEAST_LINES = 2


class _Projection(NamedTuple):
    """Where a gate, up or down projection lies in a stored matrix, which may hold another projection too."""

    matrix: StoredMatrix
    outputs: range
    inputs: int


def sample_experts(reader: CheckpointReader, transposed: bool) -> str:
    """`FORMATS:DIGEST`. `transposed` says that the family's float experts usually lie `[inputs, outputs]`."""
    digest, formats = hashlib.sha256(), set()
    for number, expert in enumerate(reader.stored.experts):
        for which, projection in enumerate(_projections(expert, reader.spec.experts)):
            formats.add(_comparable(projection.matrix.format))
            for values in _sample(reader, projection, expert.index, 3 * number + which, transposed):
                rounded = values.astype(ml_dtypes.bfloat16, copy=False)
                digest.update(hashlib.sha1(rounded.tobytes(), usedforsecurity=False).digest())
    return f"{'+'.join(sorted(formats))}:{digest.hexdigest()[:16]}"


def _projections(expert: StoredExpert, spec: ExpertSpec) -> tuple[_Projection, ...]:
    width, hidden = spec.width, expert.down.shape[0]
    gate, up = range(width), range(width, 2 * width) if expert.up is expert.gate else range(width)
    if expert.interleaved:
        gate, up = range(0, 2 * width, 2), range(1, 2 * width, 2)
    return (
        *([_Projection(expert.gate, gate, hidden)] if expert.gate else []),
        _Projection(expert.up, up, hidden),
        _Projection(expert.down, range(hidden), width),
    )


def _sample(
    reader: CheckpointReader, projection: _Projection, index: int, turn: int, transposed: bool
) -> Iterator[np.ndarray]:
    """A run of whole rows (or columns) that costs one short read, then any bias. `turn` says where the run starts."""
    matrix, outputs, inputs = projection

    def run(lines: int, length: int) -> slice:
        count = min(lines, max(_LEAST_LINES, -(-SAMPLED_VALUES // length)))
        start = turn * 7919 % (lines - count + 1)
        return slice(start, start + count)

    by_columns = transposed and not matrix.format.quantised
    rows = outputs if by_columns else outputs[run(len(outputs), inputs)]
    columns = run(inputs, len(outputs)) if by_columns else slice(0, inputs)
    part = reader.tensors, index, slice(rows[0], rows[-1] + 1), columns
    values = (matrix.read(*part).decode() if matrix.format.quantised else matrix.values.read(*part))[:: rows.step]
    yield values.T if by_columns else values
    if (bias := matrix.read_bias(reader.tensors, index, slice(outputs[0], outputs[-1] + 1))) is not None:
        yield bias[:: outputs.step]


def _comparable(format: WeightFormat) -> str:
    """A float32 checkpoint and its bfloat16 copy give one checkpoint digest. Other roundings cannot be compared."""
    return "bfloat16" if format.element == "float32" else str(format)
