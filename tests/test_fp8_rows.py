"""Rows in FP8 on the wire, against ml_dtypes' own casts."""

import numpy as np
import pytest

from moe_cluster.arrays import FLOATS, FP8
from moe_cluster.wire import fp8

BFLOAT16 = FLOATS["bfloat16"]
EVERY_BFLOAT16 = np.arange(1 << 16, dtype=np.uint16).view(BFLOAT16)


def assert_packs_as_a_cast(x):
    rows = fp8.pack(x)
    scales, wide = np.ascontiguousarray(rows[:, -4:]).view(np.float32), x.astype(np.float32)
    peaks = np.abs(wide).max(axis=1, keepdims=True) / scales
    assert ((peaks < 256) & ((peaks >= 128) | (scales == 2.0**-126))).all()
    np.testing.assert_array_equal(rows[:, :-4].view(np.uint8), (wide / scales).astype(FP8).view(np.uint8))


@pytest.mark.parametrize("exponent", [0, 1, 5, 8, 9, 14, 15, 16, 100, 127, 140, 254])
def test_every_bfloat16_up_to_a_peak(exponent):
    assert_packs_as_a_cast(EVERY_BFLOAT16[(np.arange(1 << 16) & 0x7FFF) >> 7 <= exponent].repeat(20)[None])


@pytest.mark.parametrize("shape", [(1, 70), (90, 1001)])
@pytest.mark.parametrize("dtype", FLOATS.values(), ids=str)
def test_rows_of_every_dtype_with_zeros_and_near_ties(dtype, shape):
    rng = np.random.default_rng(0)
    ties = rng.integers(-64, 64, shape) * (1 + rng.integers(-1, 2, shape) * 2.0**-20)
    x = (ties * 2.0 ** rng.integers(-20, 4, shape)).astype(dtype)
    assert_packs_as_a_cast(x)
    assert_packs_as_a_cast(np.asfortranarray(x))


@pytest.mark.parametrize("width", [70, 9000])
def test_a_value_that_is_not_finite_spoils_only_its_row(width):
    x = np.ones((3, width), BFLOAT16)
    x[0, 5], x[1, 5] = np.nan, -np.inf
    y = fp8.unpack(fp8.pack(x), np.dtype(np.float32))
    assert np.isfinite(y).all(axis=1).tolist() == [False, False, True]
    assert (y[2] == 1).all()


@pytest.mark.parametrize("scale", [2.0**-126, 2.0**-120, 2.0**-119, 2.0**-7, 1, 0.3, -2, 0, 2.0**118, 2.0**120])
@pytest.mark.parametrize("dtype", FLOATS.values(), ids=str)
def test_every_code_unpacks_as_its_product_with_the_scale(dtype, scale):
    codes = np.tile(np.arange(256, dtype=np.uint8), (2, 20)).view(FP8)
    rows = np.hstack([codes, np.full((2, 1), scale, np.float32).view(FP8)])
    with np.errstate(over="ignore", invalid="ignore"):
        right = (codes.astype(np.float32) * np.float32(scale)).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(fp8.unpack(rows, dtype).astype(np.float32), right)
