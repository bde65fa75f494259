"""`LayerReader`s: one over a checkpoint's tensors, and one that makes weights up."""

import functools
from dataclasses import dataclass

import numpy as np

from moe_cluster.checkpoint.layout import StoredExpert, StoredLayer
from moe_cluster.checkpoint.matrices import StoredMatrix
from moe_cluster.checkpoint.quantize import encode
from moe_cluster.checkpoint.tensors import Tensor, Tensors
from moe_cluster.formats import Matrix, WeightFormat
from moe_cluster.spec import ExpertSpec, LayerSpec
from moe_cluster.weights import Expert, RouterWeights


@dataclass(frozen=True)
class CheckpointReader:
    tensors: Tensors
    stored: StoredLayer
    spec: LayerSpec

    def router(self) -> RouterWeights[np.ndarray]:
        def read(tensor: Tensor) -> np.ndarray:
            whole = self.tensors.read(tensor, (1, *(1, *tensor.shape)[-2:]), (0, slice(None), slice(None)))  # type: ignore[arg-type]
            return np.ascontiguousarray(whole.reshape(tensor.shape).T, np.float32)

        stored = self.stored
        optional = (stored.router_bias, stored.selection_bias, stored.shared_gate)
        return RouterWeights(read(stored.router), *(None if tensor is None else read(tensor) for tensor in optional))

    def expert(self, index: int, width: slice) -> Expert:
        return self._read(self.stored.experts[index], self.spec.experts, width)

    def shared(self, width: slice) -> Expert:
        assert self.stored.shared and self.spec.shared
        return self._read(self.stored.shared, self.spec.shared, width)

    def _read(self, stored: StoredExpert, spec: ExpertSpec, width: slice) -> Expert:
        hidden, formats = slice(0, self.spec.hidden), spec.formats

        def read(matrix: StoredMatrix, rows: slice, columns: slice) -> tuple[Matrix, np.ndarray | None]:
            return matrix.read(self.tensors, stored.index, rows, columns), matrix.read_bias(
                self.tensors, stored.index, rows
            )

        fused, count = stored.up is stored.gate, width.stop - width.start
        # In one read where the two lie together: apart, each would be a range of a transposed tensor's columns.
        if stored.interleaved or (fused and count == spec.width):
            both, bias = read(stored.gate, slice(2 * width.start, 2 * width.stop), hidden)
            halves = (
                (slice(0, None, 2), slice(1, None, 2)) if stored.interleaved else (slice(count), slice(count, None))
            )
            gate, up = map(both.rows, halves)
            gate_bias, up_bias = (None if bias is None else bias[half] for half in halves)
        else:
            offset = spec.width if fused else 0
            gate, gate_bias = read(stored.gate, width, hidden)
            up, up_bias = read(stored.up, slice(offset + width.start, offset + width.stop), hidden)
        # A new per-channel scale must see the whole row, and a stored block can only be decoded from its start.
        changes = stored.down.format != formats.down
        whole_rows = changes and (stored.down.format.quantised or (formats.down.quantised and not formats.down.block))
        down, down_bias = read(stored.down, hidden, slice(0, spec.width) if whole_rows else width)
        down = _convert(down, formats.down)
        matrices = _convert(gate, formats.gate), _convert(up, formats.up), down.columns(width) if whole_rows else down
        return Expert(*matrices, gate_bias, up_bias, down_bias)


def _convert(matrix: Matrix, format: WeightFormat) -> Matrix:
    return matrix if matrix.format == format else encode(matrix.decode(), format)


@dataclass(frozen=True)
class DummyReader:
    """Random weights that do not depend on the mesh. Experts are rotations of one, which is far quicker to make."""

    spec: LayerSpec
    seed: int

    def router(self) -> RouterWeights[np.ndarray]:
        spec, rng = self.spec, np.random.default_rng(self.seed)

        def normal(wanted: bool, *shape: int) -> np.ndarray | None:
            return rng.standard_normal(shape, np.float32) * spec.hidden**-0.5 if wanted else None

        return RouterWeights(
            normal(True, spec.hidden, spec.num_experts),  # type: ignore[arg-type]
            normal(spec.routing.router_bias, spec.num_experts),
            normal(spec.routing.selection_bias, spec.num_experts),
            normal(spec.shared_gate, spec.hidden, 1),
        )

    def expert(self, index: int, width: slice) -> Expert:
        base = _random_expert(self.spec.experts, self.spec.hidden).part(width)
        order = np.roll(np.arange(self.spec.hidden), 1 + index + self.seed * self.spec.num_experts)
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
    return Expert(gate, up, matrix(hidden, width, formats.down), *biases)
