"""Weight formats, and a matrix held in one of them on the host."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np

from moe_cluster.errors import ConfigError

Element = Literal["float32", "float16", "bfloat16", "fp8", "int8", "mxfp4"]

STORAGE: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "fp8": np.dtype(ml_dtypes.float8_e4m3fn),
    "int8": np.dtype(np.int8),
    "mxfp4": np.dtype(np.uint8),
}
MX_BLOCK = 32
E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class WeightFormat:
    """How a matrix `[out, in]` is stored.

    A quantised matrix has one scale for each output and each `block` of inputs (None: all of them).
    Coarser scales (per tensor, 128x128) are repeated into that form, which keeps every value exact.
    """

    element: Element = "bfloat16"
    block: int | None = None

    def __post_init__(self) -> None:
        if self.element not in STORAGE:
            raise ConfigError(f"unknown weight format {self.element!r}; known: {', '.join(STORAGE)}")
        if self.element == "mxfp4" and self.block != MX_BLOCK:
            raise ConfigError(f"mxfp4 has blocks of {MX_BLOCK}, not {self.block}")
        if self.block is not None and (self.block < 1 or not self.quantised):
            raise ConfigError(f"{self.element} cannot have scale blocks of {self.block}")

    @property
    def quantised(self) -> bool:
        return self.element in ("fp8", "int8", "mxfp4")

    @property
    def per_item(self) -> int:
        """Weights in one item of the stored array."""
        return 2 if self.element == "mxfp4" else 1

    @property
    def scale_dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.element == "mxfp4" else np.float32)

    def blocks(self, inputs: int) -> int:
        """Scales for each output."""
        return math.ceil(inputs / self.block) if self.block else 1

    def nbytes(self, outputs: int, inputs: int) -> int:
        values = outputs * inputs * STORAGE[self.element].itemsize // self.per_item
        return values + self.quantised * outputs * self.blocks(inputs) * self.scale_dtype.itemsize

    def __str__(self) -> str:
        return f"{self.element}/{self.block}" if self.block and self.element != "mxfp4" else self.element


MXFP4 = WeightFormat("mxfp4", MX_BLOCK)


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight matrix as checkpoints orient it: `y = x @ matrix.decode().T`.

    `values` is `[out, in]`; for MXFP4 it is `[out, in / 2]` bytes, low nibble first.
    `scales` is `[out, blocks]`: float32 factors, or for MXFP4 exponents biased by 127.
    """

    format: WeightFormat
    values: np.ndarray
    scales: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.values.ndim != 2 or self.values.dtype != STORAGE[self.format.element]:
            raise ConfigError(f"a {self.format} matrix cannot hold {self.values.dtype}{list(self.values.shape)}")
        outputs, inputs = self.shape
        wanted = ((outputs, self.format.blocks(inputs)), self.format.scale_dtype) if self.format.quantised else None
        given = None if self.scales is None else (self.scales.shape, self.scales.dtype)
        if given != wanted:
            raise ConfigError(f"a {self.format} matrix [{outputs}, {inputs}] needs scales {wanted}, got {given}")

    @classmethod
    def of(cls, values: np.ndarray) -> Matrix:
        """An unquantised matrix."""
        return cls(WeightFormat(values.dtype.name), values)  # type: ignore[arg-type]

    @classmethod
    def zeros(cls, format: WeightFormat, outputs: int, inputs: int) -> Matrix:
        values = np.zeros((outputs, math.ceil(inputs / format.per_item)), STORAGE[format.element])
        scales = np.zeros((outputs, format.blocks(inputs)), format.scale_dtype) if format.quantised else None
        return cls(format, values, scales)

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1] * self.format.per_item

    def rows(self, outputs: slice | np.ndarray) -> Matrix:
        return Matrix(self.format, self.values[outputs], None if self.scales is None else self.scales[outputs])

    def columns(self, inputs: slice) -> Matrix:
        """A range of inputs, which must start on a scale block."""
        start, stop, _ = inputs.indices(self.shape[1])
        scales, block, per_item = self.scales, self.format.block, self.format.per_item
        if scales is not None and block:
            scales = scales[:, start // block : math.ceil(stop / block)]
        return Matrix(self.format, self.values[:, start // per_item : math.ceil(stop / per_item)], scales)

    def padded(self, outputs: int, inputs: int) -> Matrix:
        """The same matrix with zeros after its last row and column."""
        if (outputs, inputs) == self.shape:
            return self
        whole = Matrix.zeros(self.format, outputs, inputs)
        for target, source in ((whole.values, self.values), (whole.scales, self.scales)):
            if target is not None and source is not None:
                target[: source.shape[0], : source.shape[1]] = source
        return whole

    def decode(self) -> np.ndarray:
        """The values as float32 `[out, in]`."""
        if self.scales is None:
            return self.values.astype(np.float32)
        if self.format.element == "mxfp4":
            codes = np.stack([self.values & 15, self.values >> 4], axis=-1).reshape(self.shape)
            values, scales = E2M1_VALUES[codes], np.ldexp(np.float32(1), self.scales.astype(np.int32) - 127)
        else:
            values, scales = self.values.astype(np.float32), self.scales
        if self.format.block:
            scales = np.repeat(scales, self.format.block, axis=1)[:, : self.shape[1]]
        return values * scales
