"""One stored matrix: its format as its dtype decides, its scales and bias, and reading a part of it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from moe_cluster.checkpoint.scheme import READABLE
from moe_cluster.checkpoint.tensors import Tensor, Tensors
from moe_cluster.errors import CheckpointError
from moe_cluster.formats import MX_BLOCK, MXFP4, Matrix, WeightFormat

_FLOATS: dict[str, Any] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_BYTES: dict[str, Any] = {"F8_E4M3": "fp8", "I8": "int8"}
_EXPONENTS = ("U8", "F8_E8M0")


@dataclass(frozen=True)
class Wanted:
    """A matrix that the config calls for."""

    name: str
    shape: tuple[int, int]  # outputs, inputs
    bias: bool = False
    stack: tuple[int, ...] = ()  # (experts,), if the tensor holds them all
    transposed: bool = False


@dataclass(frozen=True)
class Grid:
    """A tensor seen as `[stack, outputs, inputs]`, or the transpose of each of those."""

    tensor: Tensor
    rows: int
    columns: int
    transposed: bool = False

    def read(self, tensors: Tensors, index: int, rows: slice, columns: slice) -> np.ndarray:
        if self.transposed:
            return tensors.read(self.tensor, (-1, self.columns, self.rows), (index, columns, rows)).T
        return tensors.read(self.tensor, (-1, self.rows, self.columns), (index, rows, columns))


@dataclass(frozen=True)
class StoredMatrix:
    format: WeightFormat
    values: Grid
    scales: Grid | None = None
    rows_per_scale: int = 1
    bias: Grid | None = None

    def read(self, tensors: Tensors, index: int, rows: slice, columns: slice) -> Matrix:
        """Of expert `index` in a stack, else 0. `columns` must start on a scale block."""
        format, per_item = self.format, self.format.per_item
        values = self.values.read(tensors, index, rows, _covering(columns, per_item))
        if self.scales is None:
            return Matrix(format, values)
        blocks = _covering(columns, format.block) if format.block else slice(0, 1)
        scales = self.scales.read(tensors, index, _covering(rows, self.rows_per_scale), blocks)
        scales = scales[np.arange(rows.start, rows.stop) // self.rows_per_scale - rows.start // self.rows_per_scale]
        if format != MXFP4 and scales.dtype == np.uint8:
            scales = np.ldexp(np.float32(1), scales.astype(np.int32) - 127)
        return Matrix(format, values, scales.astype(format.scale_dtype))

    def read_bias(self, tensors: Tensors, index: int, rows: slice) -> np.ndarray | None:
        return None if self.bias is None else self.bias.read(tensors, index, rows, slice(0, 1))[:, 0].astype(np.float32)


def is_stored(tensors: Tensors, name: str) -> bool:
    return name in tensors or f"{name}_blocks" in tensors


def find_floats(tensors: Tensors, name: str, shape: tuple[int, ...]) -> Tensor:
    tensor = tensors[name]
    if tensor.dtype not in _FLOATS:
        raise tensors.error(tensor, f"is {tensor.dtype}, and must be a float of 16 or 32 bits; {READABLE}")
    return _with_shape(tensors, tensor, shape)


def find_matrix(tensors: Tensors, wanted: Wanted, block: tuple[int, int]) -> StoredMatrix:
    """`block` is what one scale covers, if there turns out to be a grid of them."""
    name, stack, (outputs, inputs) = wanted.name, wanted.stack, wanted.shape
    bias = None
    if wanted.bias:
        bias_name = name.removesuffix("weight") + "bias" if name.endswith(".weight") else f"{name}_bias"
        bias = Grid(find_floats(tensors, bias_name, (*stack, outputs)), outputs, 1)
    tensor = tensors[f"{name}_blocks" if f"{name}_blocks" in tensors else name]
    if tensor.dtype == "U8":
        blocks = math.ceil(inputs / MX_BLOCK)
        packed = (blocks, MX_BLOCK // 2) if tensor.name != name else (math.ceil(inputs / 2),)
        values = Grid(_with_shape(tensors, tensor, (*stack, outputs, *packed)), outputs, math.prod(packed))
        scales = _find_scales(tensors, tensor, name)
        if scales.dtype not in _EXPONENTS:
            raise tensors.error(scales, f"is {scales.dtype}, as in NVFP4 or int4, not MXFP4's exponents; {READABLE}")
        return StoredMatrix(
            MXFP4, values, Grid(_with_shape(tensors, scales, (*stack, outputs, blocks)), outputs, blocks), 1, bias
        )
    if tensor.dtype not in _FLOATS | _BYTES:
        raise tensors.error(tensor, f"is {tensor.dtype}, which moe-cluster does not read; {READABLE}")

    def stored(rows: int, columns: int) -> tuple[int, ...]:
        return (*stack, columns, rows) if wanted.transposed else (*stack, rows, columns)

    values = Grid(_with_shape(tensors, tensor, stored(outputs, inputs)), outputs, inputs, wanted.transposed)
    if tensor.dtype in _FLOATS:
        return StoredMatrix(WeightFormat(_FLOATS[tensor.dtype]), values, bias=bias)

    scales = _find_scales(tensors, tensor, name)
    if scales.dtype not in (*_FLOATS, *_EXPONENTS):
        raise tensors.error(scales, f"is {scales.dtype}, which is no scale that moe-cluster reads; {READABLE}")
    grid = math.ceil(outputs / block[0]), math.ceil(inputs / block[1])
    for shapes, rows_per_scale, size in (
        ([stored(*grid)], block[0], block[1]),
        ([stored(outputs, 1), (*stack, outputs, 1), (*stack, outputs)], 1, None),
        ([stack, (*stack, 1), (*stack, 1, 1)], outputs, None),
    ):
        if scales.shape in shapes:
            format = WeightFormat(_BYTES[tensor.dtype], size)
            found = Grid(scales, math.ceil(outputs / rows_per_scale), format.blocks(inputs), wanted.transposed)
            return StoredMatrix(format, values, found, rows_per_scale, bias)
    raise _wrong_shape(tensors, scales, f"{list(stored(*grid))}, or one scale per output or per tensor")


def _find_scales(tensors: Tensors, weight: Tensor, name: str) -> Tensor:
    for suffix in ("_zero_point", "_scale_2"):
        if name + suffix in tensors:
            raise tensors.error(weight, f"has a {suffix[1:]}, which moe-cluster does not read; {READABLE}")
    for suffix in ("_scale_inv", "_scale", "_scales"):
        if name + suffix in tensors:
            return tensors[name + suffix]
    remedy = "download the checkpoint again, or export it with its scales"
    raise tensors.error(weight, f"is {weight.dtype} but has no scale (_scale_inv, _scale or _scales); {remedy}")


def _with_shape(tensors: Tensors, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape:
        raise _wrong_shape(tensors, tensor, str(list(shape)))
    return tensor


def _wrong_shape(tensors: Tensors, tensor: Tensor, expected: str) -> CheckpointError:
    remedy = "use the config.json that came with these weights"
    return tensors.error(tensor, f"has shape {list(tensor.shape)}, but the config implies {expected}; {remedy}")


def _covering(items: slice, size: int) -> slice:
    """The groups of `size` that hold `items`."""
    return slice(items.start // size, math.ceil(items.stop / size))
