"""A matrix where it lies in a checkpoint, and reading a part of it into one of the forms that kernels know."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from moe_cluster.checkpoint.tensors import Range, Tensor, Tensors
from moe_cluster.formats import MXFP4, STORAGE, Matrix, WeightFormat, from_exponents, pack_nibbles, unpack_nibbles

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight outputs
# By dtype: the bits of a value's size, and the least of them that is not finite.
_NOT_FINITE = {
    STORAGE["float32"]: (0x7FFFFFFF, 0x7F800000),
    STORAGE["float16"]: (0x7FFF, 0x7C00),
    STORAGE["bfloat16"]: (0x7FFF, 0x7F80),
    STORAGE["fp8"]: (0x7F, 0x7F),
}
_DAMAGED = "download the checkpoint again, or export it again"


@dataclass(frozen=True)
class Grid:
    """A tensor seen as `[stack, rows, columns]`, or the transpose of each of those."""

    tensor: Tensor
    rows: int
    columns: int
    transposed: bool = False

    def range(self, index: int) -> Range:
        """Where one matrix of the stack lies."""
        tensor, stack = self.tensor, max(1, math.prod(self.tensor.shape) // (self.rows * self.columns))
        start = tensor.start + index % stack * (tensor.size // stack)
        return Range(tensor.file, start, start + tensor.size // stack)

    def read(
        self, tensors: Tensors, index: int = 0, rows: slice = slice(None), columns: slice = slice(None)
    ) -> np.ndarray:
        """Refuses NaN and infinity. A tensor with no stack is the same for every `index`."""
        index *= math.prod(self.tensor.shape) > self.rows * self.columns
        if self.transposed:
            array = tensors.read(self.tensor, (-1, self.columns, self.rows), (index, columns, rows)).T
        else:
            array = tensors.read(self.tensor, (-1, self.rows, self.columns), (index, rows, columns))
        if array.dtype in _NOT_FINITE:  # by the bits, which is many times quicker than `isfinite` on these types
            size, least = _NOT_FINITE[array.dtype]
            bits = (array.T if self.transposed else array).view(f"uint{8 * array.itemsize}")
            if any((bits[at : at + 64] & size).max() >= least for at in range(0, len(bits), 64)):
                raise tensors.error(self.tensor, f"holds a NaN or an infinity; {_DAMAGED}")
        return array


@dataclass(frozen=True)
class Packed:
    """Unsigned integers in 32-bit words, lowest bits first. Half their range stands for zero."""

    words: Grid
    bits: int
    along: Literal["inputs", "outputs"]
    awq_order: bool = False
    less_one: bool = False  # as the first version of GPTQ stores zero points

    @property
    def tensor(self) -> Tensor:
        return self.words.tensor

    def read(self, tensors: Tensors, index: int, rows: slice, columns: slice) -> np.ndarray:
        """As int8."""
        if self.along == "inputs":
            return self._unpack(self.words.read(tensors, index, rows, _covering(columns, 32 // self.bits)), columns)
        return self._unpack(self.words.read(tensors, index, _covering(rows, 32 // self.bits), columns).T, rows).T

    def read_nibbles(self, tensors: Tensors, index: int, rows: slice, columns: slice) -> np.ndarray:
        """Two to a byte, as a `Matrix` holds them."""
        if self.along == "outputs" or columns.start % 8:
            return pack_nibbles(self.read(tensors, index, rows, columns))
        words = np.ascontiguousarray(self.words.read(tensors, index, rows, _covering(columns, 8)))
        return words.view(np.uint8)[:, : math.ceil((columns.stop - columns.start) / 2)] ^ 0x88

    def _unpack(self, words: np.ndarray, wanted: slice) -> np.ndarray:
        words = np.ascontiguousarray(words).view(np.uint32)
        if self.less_one:  # GPTQModel subtracts from the whole word, so a zero of 0 has borrowed from its neighbour.
            words = words + np.uint32(0x11111111 if self.bits == 4 else 0x01010101)
        fields = unpack_nibbles(words.view(np.uint8)) if self.bits == 4 else words.view(np.uint8)
        if self.awq_order:
            fields = fields.reshape(len(fields), -1, 8)[:, :, _AWQ_PLACES].reshape(fields.shape)
        skip = wanted.start % (32 // self.bits)
        return (fields[:, skip : skip + wanted.stop - wanted.start] - np.uint8(2 ** (self.bits - 1))).view(np.int8)


@dataclass(frozen=True)
class StoredMatrix:
    format: WeightFormat
    shape: tuple[int, int]  # outputs, inputs
    values: Grid | Packed
    scales: Grid | None = None
    rows_per_scale: int = 1
    zero_points: Grid | Packed | None = None  # A symmetric format may store them too, and they must then be equal.
    factor: Grid | None = None  # one number, NVFP4's second scale
    factor_divides: bool = False
    scales_divide: bool = False
    blocks_per_scale: int = 1
    is_unpacked: bool = False  # Each 4-bit value has a byte to itself.
    groups: Grid | None = None  # [1, inputs]: each input's scale block
    bias: Grid | None = None
    zero_bias: Grid | None = None  # GPTQ's writers store one for a layer that has none

    @property
    def grids(self) -> list[Grid]:
        parts = (part.words if isinstance(part, Packed) else part for part in vars(self).values())
        return [part for part in parts if isinstance(part, Grid)]

    def read(self, tensors: Tensors, index: int = 0, rows: slice | None = None, columns: slice | None = None) -> Matrix:
        """Of expert `index` in a stack. `columns` must start on a scale block, and be all of a reordered matrix."""
        format, rows, columns = self.format, rows or slice(0, self.shape[0]), columns or slice(0, self.shape[1])
        if self.zero_bias and self.zero_bias.read(tensors, index).any():
            remedy = "this family's experts have none, so check the config's model_type"
            raise tensors.error(self.zero_bias.tensor, f"is a bias that is not zero; {remedy}")
        order = self._read_order(tensors, index)
        values = self._read_values(tensors, index, rows, columns, order)
        if self.scales is None:
            return Matrix.of(values)  # An adapter's sums are wider than the stored values.
        blocks = _covering(columns, format.block) if format.block else slice(0, 1)

        def for_each_row(grid: Grid | Packed) -> np.ndarray:
            height, width = self.rows_per_scale, self.blocks_per_scale
            array = grid.read(tensors, index, _covering(rows, height), _covering(blocks, width))
            array = array[np.arange(rows.start, rows.stop) // height - rows.start // height]
            if width == 1:
                return array
            return array.take(np.arange(blocks.start, blocks.stop) // width - blocks.start // width, axis=1)

        scales, zero_points = for_each_row(self.scales), for_each_row(self.zero_points) if self.zero_points else None
        if scales.dtype == np.uint8:
            if scales.max() == 255:
                raise tensors.error(self.scales.tensor, f"holds a NaN, the exponent 255; {_DAMAGED}")
            scales = scales if format == MXFP4 else from_exponents(scales)
        if self.scales_divide:
            scales = _inverse(scales, tensors, self.scales.tensor)
        if self.zero_points and zero_points is not None and not format.zero_point:
            if zero_points.min() != zero_points.max():
                cause = "has zero points that differ, but the config says that it is symmetric"
                raise tensors.error(self.zero_points.tensor, f"{cause}; correct `sym` in its quantization_config")
            zero_points = None
        factors = self._read_factors(tensors, index, len(values))
        return Matrix(format, values, scales.astype(format.scale_dtype), zero_points, factors, order)

    def read_bias(self, tensors: Tensors, index: int, rows: slice) -> np.ndarray | None:
        return None if self.bias is None else self.bias.read(tensors, index, rows)[:, 0].astype(np.float32)

    def reordered(self, reordered: bool) -> "StoredMatrix":
        return replace(self, format=replace(self.format, reordered=reordered))

    def is_shuffled(self, tensors: Tensors, index: int = 0) -> bool:
        order = self.reordered(True)._read_order(tensors, index) if self.groups else None
        return order is not None and bool((np.diff(order) != 1).any())

    def _read_order(self, tensors: Tensors, index: int) -> np.ndarray | None:
        """The inputs, sorted by their scale block."""
        plain = np.arange(self.shape[1], dtype=np.int32)
        if self.groups is None or ((groups := self.groups.read(tensors, index)[0]) == -1).all():
            return plain if self.format.reordered else None
        order, size = np.argsort(groups, kind="stable").astype(np.int32), self.format.block or len(plain)
        if not np.array_equal(groups[order], plain // size):
            raise tensors.error(self.groups.tensor, f"does not put {size} inputs in each group; {_DAMAGED}")
        if not self.format.reordered and not np.array_equal(order, plain):
            remedy = "set desc_act (or actorder) in its quantization_config"
            raise tensors.error(self.groups.tensor, f"shuffles the inputs, but the config says that none do; {remedy}")
        return order if self.format.reordered else None

    def _read_values(
        self, tensors: Tensors, index: int, rows: slice, columns: slice, order: np.ndarray | None
    ) -> np.ndarray:
        nibbles = self.format.per_item == 2
        if order is not None or self.is_unpacked:
            codes = self.values.read(tensors, index, rows, columns)[:, slice(None) if order is None else order]
            if self.is_unpacked and not -8 <= codes.min() <= codes.max() < 8:
                cause = "has values of more than 4 bits; correct `num_bits` in its quantization_config"
                raise tensors.error(self.values.tensor, cause)
            return pack_nibbles(codes) if nibbles else codes
        if isinstance(self.values, Packed):
            return (self.values.read_nibbles if nibbles else self.values.read)(tensors, index, rows, columns)
        values = self.values.read(tensors, index, rows, _covering(columns, self.format.per_item))
        return values.view(np.uint8) if nibbles else values

    def _read_factors(self, tensors: Tensors, index: int, rows: int) -> np.ndarray | None:
        if self.factor is None:
            return None
        factor = self.factor.read(tensors, index)
        factor = _inverse(factor, tensors, self.factor.tensor) if self.factor_divides else factor
        return np.full((rows, 1), factor[0, 0], np.float32)


def _inverse(divisors: np.ndarray, tensors: Tensors, source: Tensor) -> np.ndarray:
    wide = divisors.astype(np.float64)
    if (least := np.abs(wide).min()) < np.finfo(np.float32).tiny:
        raise tensors.error(source, f"holds {least}, which nothing can be divided by; {_DAMAGED}")
    return 1 / wide


def _covering(items: slice, size: int) -> slice:
    """The groups of `size` that hold `items`."""
    return slice(items.start // size, math.ceil(items.stop / size))
