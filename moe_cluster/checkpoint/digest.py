"""Names a layer's weights by their values: all of the router and the biases, and a sample of every matrix."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from moe_cluster.checkpoint.layout import StoredExpert
from moe_cluster.checkpoint.matrices import StoredMatrix
from moe_cluster.checkpoint.quantize import encode
from moe_cluster.checkpoint.readers import CheckpointReader
from moe_cluster.formats import WeightFormat
from moe_cluster.spec import ExpertSpec, LayerSpec

# Of each matrix. A change to 1% of a matrix's values, chosen at random, escapes with a chance of 1e-9.
SAMPLED_VALUES = 2048
_LEAST_LINES = 2


class Digests(NamedTuple):
    weights: str  # of what is served: after an adapter, `--dtype` and `--quantize`
    checkpoint: str  # `FORMATS:DIGEST` of the routed experts as they are stored, for an engine to compare with its own


class _Projection(NamedTuple):
    """Where a gate, up or down projection lies in a stored matrix, which may hold another projection too."""

    matrix: StoredMatrix
    outputs: range
    inputs: int
    served: WeightFormat


def digest_layer(reader: CheckpointReader, transposed: bool) -> Digests:
    """`transposed` says that the family's float experts usually lie `[inputs, outputs]` in their files."""
    spec, stored = reader.spec, reader.stored
    served, checkpoint, stored_formats = hashlib.sha256(), hashlib.sha256(), set()
    for array in vars(reader.router()).values():
        served.update(b"-" if array is None else _short_hash(array.astype(np.float32, copy=False).tobytes()))
    for members, expert_spec in ((stored.experts, spec.experts), ([stored.shared], spec.shared)):
        if expert_spec is None:
            continue
        routed = members is stored.experts
        for number, member in enumerate(filter(None, members)):
            for which, projection in enumerate(_projections(member, expert_spec)):
                sample, *bias = _sample(reader, projection, member.index, 3 * number + which, transposed and routed)
                hashes = [_hash(values) for values in (sample, *bias)]
                if routed:
                    stored_formats.add(projection.matrix.format)
                    checkpoint.update(b"".join(coarse for coarse, _ in hashes))
                if replace(projection.matrix.format, reordered=False) != replace(projection.served, reordered=False):
                    hashes[0] = _hash(encode(sample.astype(np.float32), projection.served).decode())
                served.update(b"".join(map(b"".join, hashes)))
    formats = "+".join(sorted(set(map(_comparable, stored_formats))))
    return Digests(served.hexdigest()[:16], f"{formats}:{checkpoint.hexdigest()[:16]}")


def digest_random_layer(spec: LayerSpec, layer: int) -> Digests:
    """Random weights follow from the layer's number, shapes and formats."""
    experts = [expert and (expert.width, expert.bias, str(expert.formats)) for expert in (spec.experts, spec.shared)]
    router = spec.routing.router_bias, spec.routing.selection_bias, spec.shared_gate
    name = repr(("random", layer, spec.hidden, spec.num_experts, experts, router))
    return Digests(hashlib.sha256(name.encode()).hexdigest()[:16], "")


def _projections(expert: StoredExpert, spec: ExpertSpec) -> tuple[_Projection, ...]:
    width, formats, hidden = spec.width, spec.formats, expert.down.shape[0]
    gate, up = range(width), range(width, 2 * width) if expert.up is expert.gate else range(width)
    if expert.interleaved:
        gate, up = range(0, 2 * width, 2), range(1, 2 * width, 2)
    return (
        *([_Projection(expert.gate, gate, hidden, formats.gate)] if expert.gate else []),
        _Projection(expert.up, up, hidden, formats.up),
        _Projection(expert.down, range(hidden), width, formats.down),
    )


def _sample(
    reader: CheckpointReader, projection: _Projection, index: int, turn: int, transposed: bool
) -> Iterator[np.ndarray]:
    """A run of whole rows (or columns) that costs one short read, then any bias. `turn` says where the run starts."""
    matrix, outputs, inputs, _ = projection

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


def _hash(values: np.ndarray) -> tuple[bytes, bytes]:
    """Of the values rounded to bfloat16; and of the exact values, where they differ from those."""
    rounded = values.astype(ml_dtypes.bfloat16, copy=False)
    coarse = _short_hash(rounded.tobytes())
    if rounded is values or (exact := values.astype(np.float32).tobytes()) == rounded.astype(np.float32).tobytes():
        return coarse, b""
    return coarse, _short_hash(exact)


def _short_hash(data: bytes) -> bytes:
    """SHA-1 is about twice as quick as SHA-256. A sample is no defence against a forger in any case."""
    return hashlib.sha1(data, usedforsecurity=False).digest()


def _comparable(format: WeightFormat) -> str:
    """A float32 checkpoint and its bfloat16 copy give one checkpoint digest. Other roundings cannot be compared."""
    return "bfloat16" if format.element == "float32" else str(format)
