"""`LayerReader`s: one over a checkpoint's tensors, and one that makes weights up.

A host reads the experts of all its devices together, 8 to 32 at a time, and an expert's neighbouring tensors in one
request. Where an expert's width is split, it reads more than its share. From a URL or the hub, a range of a matrix's
columns is fetched with the gaps between its rows. `--quantize int8` and `nvfp4` read the down projection's whole rows,
so that their scales do not depend on the mesh. An expert in activation order is read whole.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np

from moe_cluster.checkpoint.layout import StoredExpert, StoredLayer
from moe_cluster.checkpoint.matrices import StoredMatrix
from moe_cluster.checkpoint.quantize import encode, needs_whole_rows
from moe_cluster.checkpoint.tensors import Tensors
from moe_cluster.formats import Matrix, WeightFormat
from moe_cluster.spec import ExpertSpec, LayerSpec
from moe_cluster.weights import Expert, RouterWeights, router_arrays

_Biased = tuple[Matrix | None, np.ndarray | None]


@dataclass(frozen=True)
class CheckpointReader:
    tensors: Tensors
    stored: StoredLayer
    spec: LayerSpec

    def router(self) -> RouterWeights[np.ndarray]:
        spec, stored, tensors = self.spec, self.stored, self.tensors
        arrays = {name: grid.read(tensors) for name, grid in stored.vectors.items()}
        arrays |= {name: matrix.read(tensors).decode() for name, matrix in stored.matrices.items()}
        if stored.router:
            arrays["weight"] = stored.router.read(tensors).decode().T
        else:
            arrays["weight"] = np.zeros((spec.hidden, spec.router_outputs))
        wanted = router_arrays(spec).items()
        return RouterWeights(
            **{n: np.ascontiguousarray(arrays[n], dtype).reshape(shape) for n, (shape, dtype) in wanted}
        )

    def expert(self, index: int, width: slice) -> Expert:
        return self._read(self.stored.experts[index], self.spec.experts, width)

    def shared(self, width: slice) -> Expert:
        assert self.stored.shared and self.spec.shared
        return self._read(self.stored.shared, self.spec.shared, width)

    def _read(self, stored: StoredExpert, spec: ExpertSpec, width: slice) -> Expert:
        whole = width.stop - width.start == spec.width
        with self.tensors.fetching(grid.range(stored.index) for grid in (stored.grids if whole else ())):
            return self._read_matrices(stored, spec, width)

    def _read_matrices(self, stored: StoredExpert, spec: ExpertSpec, width: slice) -> Expert:
        formats, whole, kept = spec.formats, slice(0, spec.width), stored.down.format
        # A stored block can only be decoded from its start, and some new scales must see the whole row.
        whole_rows = kept.reordered or (kept != formats.down and (kept.quantised or needs_whole_rows(formats.down)))
        down = stored.down.read(self.tensors, stored.index, columns=whole if whole_rows else width)
        rows: slice | np.ndarray = slice(None)
        if down.order is not None and replace(kept, reordered=False) == formats.down:
            # The order of an expert's width is free, so gate and up take down's, and no kernel need know of it.
            rows, down = down.order[width], replace(down, format=formats.down, order=None)
        inward = self._read_inward(stored, spec, width if isinstance(rows, slice) else whole)
        (gate, gate_bias), (up, up_bias) = (
            (matrix and _convert(matrix.rows(rows), format), None if bias is None else bias[rows])
            for (matrix, bias), format in zip(inward, (formats.gate, formats.up), strict=True)
        )
        assert up
        down, down_bias = _convert(down, formats.down), stored.down.read_bias(self.tensors, stored.index, slice(None))
        return Expert(gate, up, down.columns(width) if whole_rows else down, gate_bias, up_bias, down_bias)

    def _read_inward(self, stored: StoredExpert, spec: ExpertSpec, width: slice) -> list[_Biased]:
        """Gate and up."""

        def read(matrix: StoredMatrix, rows: slice) -> tuple[Matrix, np.ndarray | None]:
            return matrix.read(self.tensors, stored.index, rows), matrix.read_bias(self.tensors, stored.index, rows)

        if stored.gate is None:
            return [(None, None), read(stored.up, width)]
        fused, count = stored.up is stored.gate, width.stop - width.start
        # In one read where the two lie together: apart, each would be a range of a transposed tensor's columns.
        if fused and (stored.interleaved or count == spec.width):
            both, bias = read(stored.gate, slice(2 * width.start, 2 * width.stop))
            halves = (
                (slice(0, None, 2), slice(1, None, 2)) if stored.interleaved else (slice(count), slice(count, None))
            )
            return [(both.rows(half), None if bias is None else bias[half]) for half in halves]
        offset = spec.width if fused else 0
        return [read(stored.gate, width), read(stored.up, slice(offset + width.start, offset + width.stop))]


def _convert(matrix: Matrix, format: WeightFormat) -> Matrix:
    return matrix if matrix.format == format else encode(matrix.decode(), format)


@dataclass(frozen=True)
class DummyReader:
    """Random weights that do not depend on the mesh. Experts are rotations of one, which is far quicker to make."""

    spec: LayerSpec
    seed: int

    def router(self) -> RouterWeights[np.ndarray]:
        rng, size = np.random.default_rng(self.seed), self.spec.hidden**-0.5

        def normal(name: str, shape: tuple[int, ...]) -> np.ndarray:
            return rng.standard_normal(shape, np.float32) * size + name.endswith("norm")

        arrays = router_arrays(self.spec).items()
        return RouterWeights(**{name: normal(name, shape).astype(dtype) for name, (shape, dtype) in arrays})

    def expert(self, index: int, width: slice) -> Expert:
        base = _random_expert(self.spec.experts, self.spec.expert_hidden).part(width)
        order = np.roll(np.arange(self.spec.expert_hidden), 1 + index + self.seed * self.spec.num_experts)
        return Expert(base.gate, base.up, base.down.rows(order), base.gate_bias, base.up_bias, base.down_bias)

    def shared(self, width: slice) -> Expert:
        assert self.spec.shared
        return _random_expert(self.spec.shared, self.spec.hidden).part(width)


@functools.lru_cache(maxsize=2)
def _random_expert(spec: ExpertSpec, hidden: int) -> Expert:
    rng, width, formats = np.random.default_rng(0), spec.width, spec.formats

    def matrix(outputs: int, inputs: int, format: WeightFormat) -> Matrix:
        return encode(rng.standard_normal((outputs, inputs), np.float32) * inputs**-0.5, format)

    biases = [rng.standard_normal(size, np.float32) / 8 if spec.bias else None for size in (width, width, hidden)]
    gate, up = matrix(width, hidden, formats.gate), matrix(width, hidden, formats.up)
    expert = Expert(gate, up, matrix(hidden, width, formats.down), *biases)
    return expert if spec.gated else replace(expert, gate=None, gate_bias=None)
