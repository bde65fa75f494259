"""Names a layer by every byte of its weights as they are read, and by every setting that changes its answers.

No host reads a whole layer, and meshes cut it in different places. So an expert is hashed in strips of its width, by
whichever hosts read each one, and the layer's digest is that of all the strips' hashes.

The front-end joins those, and sends them back with every later read.
"""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import xxhash

from moe_cluster.errors import CheckpointError
from moe_cluster.formats import round_up
from moe_cluster.spec import ExpertSpec, LayerSpec
from moe_cluster.weights import Expert, LayerReader, RouterWeights

# uint64: the router's hash, then a row for each expert, then one for any shared expert. 0 stands for "not read".
# A row begins with the hash of what all of an expert's strips share, such as the down projection's bias.
Hashes = np.ndarray

_STRIP = 16  # of the width. A shard that begins or ends within a strip reads the whole of it.
_READERS = 8


class HashingReader:
    """A `LayerReader` that hashes what it passes on. It raises `CheckpointError` if that differs from `known`."""

    def __init__(self, reader: LayerReader, spec: LayerSpec, known: Hashes | None, files: str) -> None:
        self._reader = reader
        self._spec = spec
        self._known = known
        self._files = files
        self._row = _row_length(spec.experts)
        self._shared_at = 1 + spec.num_experts * self._row
        self.hashes = np.zeros(self._shared_at + (_row_length(spec.shared) if spec.shared else 0), np.uint64)

    def router(self) -> RouterWeights[np.ndarray]:
        router = self._read(self._reader.router)
        self._note(0, [_hash(_as_bytes(vars(router).values()))])
        return router

    def expert(self, index: int, width: slice) -> Expert:
        return self._strips(partial(self._reader.expert, index), self._spec.experts, width, 1 + index * self._row)

    def shared(self, width: slice) -> Expert:
        assert self._spec.shared
        return self._strips(self._reader.shared, self._spec.shared, width, self._shared_at)

    def read_all(self) -> Hashes:
        spec = self._spec

        def read_expert(index: int) -> None:
            self.expert(index, slice(0, spec.experts.width))

        self.router()
        if spec.shared:
            self.shared(slice(0, spec.shared.width))
        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(read_expert, range(spec.num_experts)))
        return self.hashes

    def _strips(self, read: Callable[[slice], Expert], spec: ExpertSpec, width: slice, row: int) -> Expert:
        strip = _strip_width(spec)
        start, stop = width.start // strip * strip, min(round_up(width.stop, strip), spec.width)
        expert = self._read(partial(read, slice(start, stop)))
        common, cuts = _cut(expert, strip)
        self._note(row, [_hash(common)])
        self._note(row + 1 + start // strip, [_hash(runs) for runs in zip(*cuts, strict=True)])
        if (start, stop) == (width.start, width.stop):
            return expert
        return expert.part(slice(width.start - start, width.stop - start))

    def _read(self, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except CheckpointError as error:
            if self._known is None:
                raise
            raise changed(self._files, str(error).partition(";")[0]) from None  # It was sound when it was first read.

    def _note(self, start: int, hashes: list[int]) -> None:
        place = slice(start, start + len(hashes))
        self.hashes[place] = hashes
        if self._known is not None and self._known[place].tolist() != hashes:
            raise changed(self._files, "its weights differ from those that are served")


def merge_hashes(layer: int, by_host: Iterable[Hashes]) -> Hashes:
    """A whole layer's, from what each host has read of it."""
    tables = np.stack(list(by_host))
    whole = tables.max(axis=0)
    if ((tables != whole) & (tables != 0)).any():
        remedy = "give every host the same files, and do not write to them while they are read"
        raise CheckpointError(f"the hosts have read different weights for layer {layer}; {remedy}")
    assert whole.all(), f"a part of layer {layer} was read by no host"
    return whole


def digest_layer(hashes: Hashes, spec: LayerSpec, rounding: str) -> str:
    settings = json.dumps([_settings(spec), rounding], sort_keys=True)
    return hashlib.sha256(settings.encode() + hashes.astype("<u8").tobytes()).hexdigest()[:16]


def digest_experts(hashes: Hashes, spec: LayerSpec) -> str:
    """Of the routed experts' bytes alone, which is all that an engine does not hold itself."""
    routed = hashes[1 : 1 + spec.num_experts * _row_length(spec.experts)]
    return xxhash.xxh3_64_hexdigest(routed.astype("<u8").tobytes())


def changed(files: str, evidence: str) -> CheckpointError:
    remedy = "put the old file back as it was, or serve the new one with `moe-cluster update` or a restart"
    return CheckpointError(f"{files}: it has changed since the model was opened ({evidence}); {remedy}")


def _settings(value: Any) -> Any:
    """Without the fields that have their defaults, so that a new field leaves the digests as they were."""
    if dataclasses.is_dataclass(value):
        given = [field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default]
        return {name: _settings(getattr(value, name)) for name in given}
    return float(value) if type(value) is int else value  # A config may say 2 or 2.0.


def _strip_width(spec: ExpertSpec) -> int:
    return math.lcm(_STRIP, spec.formats.down.block or 1)


def _row_length(spec: ExpertSpec) -> int:
    return 1 + math.ceil(spec.width / _strip_width(spec))


def _cut(expert: Expert, strip: int) -> tuple[list[memoryview], list[list[memoryview]]]:
    """The arrays that all strips share, and the strips of each other array."""
    down = expert.down
    common = [expert.down_bias, down.factors]
    by_row = [expert.gate_bias, expert.up_bias]
    for matrix in filter(None, (expert.gate, expert.up)):
        common.append(matrix.order)
        by_row += matrix.values, matrix.scales, matrix.zero_points, matrix.factors
    cuts = [_row_strips(array, strip) for array in by_row if array is not None]
    cuts.append(_column_strips(down.values, strip // down.format.per_item))
    grids = [grid for grid in (down.scales, down.zero_points) if grid is not None]
    if down.format.block:
        cuts += [_column_strips(grid, strip // down.format.block) for grid in grids]
    else:
        common += grids
    return _as_bytes(common), cuts


def _row_strips(array: np.ndarray, rows: int) -> list[memoryview]:
    (data,) = _as_bytes([array])
    size = rows * len(data) // len(array)
    return [data[start : start + size] for start in range(0, len(data), size)]


def _column_strips(array: np.ndarray, columns: int) -> list[memoryview]:
    """With each row of a strip as one item, a single transposition gathers them all."""
    bits = _contiguous(array)
    whole = bits.shape[1] // columns * columns
    strips = _row_strips(bits[:, :whole].view(f"V{columns * bits.itemsize}").T.copy(), 1) if whole else []
    return strips + _as_bytes([bits[:, whole:]] if whole < bits.shape[1] else [])


def _as_bytes(arrays: Iterable[np.ndarray | None]) -> list[memoryview]:
    return [_contiguous(array).ravel().view(np.uint8).data for array in arrays if array is not None]


def _contiguous(array: np.ndarray) -> np.ndarray:
    """NumPy copies its own types many times as fast as bfloat16."""
    return np.ascontiguousarray(array.view(f"V{array.itemsize}"))


def _hash(runs: Iterable[memoryview]) -> int:
    seed = 0
    for run in runs:
        seed = xxhash.xxh3_64_intdigest(run, seed)
    return seed or 1
