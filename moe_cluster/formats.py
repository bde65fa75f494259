"""Weight formats, and a matrix held in one of them on the host."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

import ml_dtypes
import numpy as np

from moe_cluster.errors import ConfigError

Element = Literal["float32", "float16", "bfloat16", "fp8", "int8", "mxfp4", "int4", "nvfp4"]
ScaleType = Literal["float32", "float16", "bfloat16"]
Default = TypeVar("Default")

STORAGE: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "fp8": np.dtype(ml_dtypes.float8_e4m3fn),
    "int8": np.dtype(np.int8),
    "mxfp4": np.dtype(np.uint8),
    "int4": np.dtype(np.uint8),
    "nvfp4": np.dtype(np.uint8),
}
MX_BLOCK, NV_BLOCK = 32, 16
E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_INT4_VALUES = np.array([*range(8), *range(-8, 0)], np.float32)
_FIXED_BLOCKS = {"mxfp4": MX_BLOCK, "nvfp4": NV_BLOCK}


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def quiet(default: Default) -> Default:
    """A field that `brief_repr` leaves out while it has its default."""
    return field(default=default, metadata={"quiet": True})


def brief_repr(self: Any) -> str:
    """A dataclass's usual `repr`, less its quiet fields. The tuning cache's key holds it, and must outlast releases."""
    shown = (f for f in fields(self) if not f.metadata.get("quiet") or getattr(self, f.name) != f.default)
    return f"{type(self).__name__}({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in shown)})"


def zero_padded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """With zeros after the end of each dimension. Like all that packs weights, it takes JAX arrays too."""
    if array.shape == shape:
        return array
    return array.__array_namespace__().pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """The low four bits of each of `codes[out, in]`, two to a byte, low nibble first."""
    codes = np.pad(codes.astype(np.uint8) & 15, ((0, 0), (0, codes.shape[1] % 2)))
    return codes[:, 0::2] | codes[:, 1::2] << 4


def unpack_nibbles(pairs: np.ndarray) -> np.ndarray:
    return pairs.__array_namespace__().stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)


@dataclass(frozen=True)
class WeightFormat:
    """How a matrix `[out, in]` is stored.

    A quantised matrix has one scale for each output and each `block` of inputs (None: all of them).
    Coarser scales (per tensor, 128x128) are repeated into that form, which keeps every value exact.
    """

    element: Element = "bfloat16"
    block: int | None = None
    scale: ScaleType = quiet("float32")  # int4 may have narrower scales, since they are a large part of its size
    zero_point: bool = quiet(False)  # integers only: each scale has a code that stands for zero
    reordered: bool = quiet(False)  # integers only: the inputs were shuffled before they were cut into blocks

    __repr__ = brief_repr

    def __post_init__(self) -> None:
        if self.element not in STORAGE:
            raise ConfigError(f"unknown weight format {self.element!r}; known: {', '.join(STORAGE)}")
        if self.block != _FIXED_BLOCKS.get(self.element, self.block):
            raise ConfigError(f"{self.element} has blocks of {_FIXED_BLOCKS[self.element]}, not {self.block}")
        if self.block is not None and (self.block < 1 or not self.quantised or (self.per_item > 1 and self.block % 8)):
            raise ConfigError(f"{self.element} cannot have scale blocks of {self.block}")
        if self.scale not in (("float32", "float16", "bfloat16") if self.element == "int4" else ("float32",)):
            raise ConfigError(f"{self.element} cannot have {self.scale} scales")
        if (self.zero_point or self.reordered) and self.element not in ("int4", "int8"):
            raise ConfigError(f"only int4 and int8 have zero points or reordered inputs, not {self.element}")

    @property
    def quantised(self) -> bool:
        return self.element not in ("float32", "float16", "bfloat16")

    @property
    def per_item(self) -> int:
        """Weights in one item of the stored array."""
        return 2 if self.element in ("mxfp4", "int4", "nvfp4") else 1

    @property
    def scale_dtype(self) -> np.dtype:
        return {"mxfp4": np.dtype(np.uint8), "nvfp4": STORAGE["fp8"]}.get(self.element, STORAGE[self.scale])

    def blocks(self, inputs: int) -> int:
        """Scales for each output."""
        return math.ceil(inputs / self.block) if self.block else 1

    def arrays(self, outputs: int, inputs: int) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of each array that a `Matrix` in this format has."""
        grid = outputs, self.blocks(inputs)
        possible = {
            "values": (True, (outputs, math.ceil(inputs / self.per_item)), STORAGE[self.element]),
            "scales": (self.quantised, grid, self.scale_dtype),
            "zero_points": (self.zero_point, grid, np.dtype(np.int8)),
            "factors": (self.element == "nvfp4", (outputs, 1), np.dtype(np.float32)),
            "order": (self.reordered, (inputs,), np.dtype(np.int32)),
        }
        return {name: (shape, dtype) for name, (present, shape, dtype) in possible.items() if present}

    def nbytes(self, outputs: int, inputs: int) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.arrays(outputs, inputs).values())

    def __str__(self) -> str:
        name = f"{self.element}/{self.block}" if self.block and self.element not in _FIXED_BLOCKS else self.element
        return name + " asymmetric" * self.zero_point + " reordered" * self.reordered


MXFP4 = WeightFormat("mxfp4", MX_BLOCK)
NVFP4 = WeightFormat("nvfp4", NV_BLOCK)


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight matrix as checkpoints orient it: `y = x @ matrix.decode().T`.

    A weight is `(value - zero point) * scale * factor`. Integers are in two's complement.
    """

    format: WeightFormat
    values: np.ndarray  # [out, in]; 4-bit values are [out, in / 2] bytes, low nibble first
    scales: np.ndarray | None = None  # [out, blocks]; MXFP4's are exponents biased by 127
    zero_points: np.ndarray | None = None  # [out, blocks]
    factors: np.ndarray | None = None  # [out, 1]: NVFP4's second scale
    order: np.ndarray | None = None  # [in]: the input that each column of `values` multiplies

    def __post_init__(self) -> None:
        if self.values.ndim != 2 or self.values.dtype != STORAGE[self.format.element]:
            raise ConfigError(f"a {self.format} matrix cannot hold {self.values.dtype}{list(self.values.shape)}")
        wanted = self.format.arrays(*self.shape)
        given = {name: (array.shape, array.dtype) for name, array in self.arrays.items()}
        for name in wanted | given:
            if given.get(name) != wanted.get(name):
                needs = f"{name} {wanted.get(name)}, got {given.get(name)}"
                raise ConfigError(f"a {self.format} matrix {list(self.shape)} needs {needs}")

    @classmethod
    def of(cls, values: np.ndarray) -> Matrix:
        """An unquantised matrix."""
        return cls(WeightFormat(values.dtype.name), values)  # type: ignore[arg-type]

    @classmethod
    def zeros(cls, format: WeightFormat, outputs: int, inputs: int) -> Matrix:
        arrays = {name: np.zeros(*kind) for name, kind in format.arrays(outputs, inputs).items()}
        if format.reordered:
            arrays["order"] = np.arange(len(arrays["order"]), dtype=np.int32)
        return cls(format, **arrays)

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1] * self.format.per_item

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """Those that this format has, by name."""
        return {name: array for name, array in vars(self).items() if name != "format" and array is not None}

    def rows(self, outputs: slice | np.ndarray) -> Matrix:
        cut = {name: array if name == "order" else array[outputs] for name, array in self.arrays.items()}
        return Matrix(self.format, **cut)

    def columns(self, inputs: slice) -> Matrix:
        """A range of inputs, which must start on a scale block."""
        start, stop, _ = inputs.indices(self.shape[1])
        if self.order is not None and stop - start < self.shape[1]:
            raise ConfigError(f"a {self.format} matrix cannot be split by its inputs")
        block, per_item = self.format.block, self.format.per_item
        blocks = slice(start // block, math.ceil(stop / block)) if block else slice(None)
        grids = (None if grid is None else grid[:, blocks] for grid in (self.scales, self.zero_points))
        values = self.values[:, start // per_item : math.ceil(stop / per_item)]
        return replace(self, values=values, scales=next(grids), zero_points=next(grids))

    def padded(self, outputs: int, inputs: int) -> Matrix:
        """The same matrix with zeros after its last row. New columns may hold anything: their inputs are zero."""
        if (outputs, inputs) == self.shape:
            return self
        wanted = self.format.arrays(outputs, inputs)
        arrays = {name: zero_padded(array, wanted[name][0]) for name, array in self.arrays.items()}
        if self.order is not None:
            arrays["order"] = np.r_[self.order, len(self.order) : len(arrays["order"])].astype(np.int32)
        return Matrix(self.format, **arrays)

    def decode(self) -> np.ndarray:
        """The values as float32 `[out, in]`."""
        format, scales = self.format, self.scales
        if scales is None:
            return self.values.astype(np.float32)

        def spread(grid: np.ndarray) -> np.ndarray:
            return np.repeat(grid, format.block, axis=1)[:, : self.shape[1]] if format.block else grid

        if format.per_item == 2:
            values = (_INT4_VALUES if format.element == "int4" else E2M1_VALUES)[unpack_nibbles(self.values)]
        else:
            values = self.values.astype(np.float32)
        if self.zero_points is not None:
            values -= spread(self.zero_points)
        values *= spread(from_exponents(scales) if format.element == "mxfp4" else scales.astype(np.float32))
        if self.factors is not None:
            values *= self.factors
        return values if self.order is None else values[:, np.argsort(self.order)]


def from_exponents(exponents: np.ndarray) -> np.ndarray:
    """E8M0 bytes as float32."""
    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 127)
