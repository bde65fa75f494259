"""The CPU kernel's bfloat16 rows against float64, where it multiplies them as 16-bit integers or in pairs."""

from dataclasses import replace

import jax
import ml_dtypes
import numpy as np
import pytest

from moe_cluster.formats import MXFP4, NVFP4, Matrix, WeightFormat, pack_nibbles, unpack_nibbles
from moe_cluster.kernels.contract import Routes
from moe_cluster.spec import Activation, ExpertSpec, Formats
from tests import reference
from tests.kernels.test_contract import NATIVE, kernel, random_case, run  # noqa: F401 (a fixture)

BFLOAT16 = ml_dtypes.bfloat16
HIDDEN, WIDTH = 512, 256
SYMMETRIC = [MXFP4, NVFP4, WeightFormat("int4", 128, "float16"), WeightFormat("int8")]
CENTRED = [WeightFormat("int4", 32, "bfloat16", zero_point=True), WeightFormat("int8", 8, zero_point=True)]
pytestmark = pytest.mark.parametrize("kernel", NATIVE, indirect=True)


def one_expert(format, rows, activation="silu"):
    spec = ExpertSpec(WIDTH, Activation(activation), formats=Formats.all(format))
    x, _, (expert,) = random_case(spec, rows, HIDDEN, "float32", slots=1)
    return x, Routes(np.zeros((rows, 1), np.int32), np.ones((rows, 1), np.float32)), expert, spec


def ignoring(matrix: Matrix, inputs):
    """With zero weights for those inputs, as quantising leaves the weights of a massive activation."""
    is_narrow = matrix.format.per_item == 2
    codes = unpack_nibbles(matrix.values) if is_narrow else matrix.values.copy()
    zero = 0 if matrix.zero_points is None else matrix.zero_points[:, inputs // matrix.format.block]
    codes[:, inputs] = np.asarray(zero).astype(codes.dtype)
    return replace(matrix, values=pack_nibbles(codes) if is_narrow else codes)


def assert_as_accurate_as_floats(kernel, x, routes, expert, spec):  # noqa: F811
    """Floats round only the activation and the answer."""
    x = x.astype(BFLOAT16)
    gate, up = (x.astype(np.float64) @ reference.decode(matrix).T for matrix in (expert.gate, expert.up))
    with np.errstate(over="ignore"):
        activation = gate / (1 + np.exp(-gate)) * up
    down = reference.decode(expert.down).T
    right = activation @ down
    in_floats = (activation.astype(BFLOAT16).astype(np.float64) @ down).astype(BFLOAT16)
    ours, theirs = (
        np.linalg.norm(y.astype(np.float64) - right, axis=1)
        for y in (run(kernel, x, routes, [expert], spec), in_floats)
    )
    assert (ours <= 1.1 * theirs).all(), (ours / theirs).round(2)


@pytest.mark.parametrize("format", SYMMETRIC + CENTRED, ids=str)
def test_every_row_with_heavy_tails_and_any_size(kernel, format):  # noqa: F811
    x, routes, expert, spec = one_expert(format, rows=48)
    x[:16] = np.random.default_rng(1).standard_t(2, (16, HIDDEN))
    x[32:] *= 10.0 ** np.arange(-10, 6)[:, None]
    assert_as_accurate_as_floats(kernel, x, routes, expert, spec)


@pytest.mark.parametrize("outliers", [[5], [5, 6, 7, 300], range(3, HIDDEN, 32), range(0, HIDDEN, 2)], ids=len)
@pytest.mark.parametrize("format", SYMMETRIC, ids=str)
def test_every_row_with_outliers_that_the_weights_ignore(kernel, format, outliers):  # noqa: F811
    sizes, outliers = [10, 30, 60, 100, 200, 400, 1e3, 1e4, 1e6, 1e20], np.array(outliers)
    x, routes, expert, spec = one_expert(format, rows=len(sizes))
    x[:, outliers] = np.array(sizes)[:, None]
    expert = replace(expert, gate=ignoring(expert.gate, outliers), up=ignoring(expert.up, outliers))
    assert_as_accurate_as_floats(kernel, x, routes, expert, spec)


@pytest.mark.parametrize("size", [30, 1e3, 1e6])
@pytest.mark.parametrize("outliers", [[5], [5, 6, 7, 200], range(3, WIDTH, 32)], ids=len)
def test_every_row_with_outliers_among_its_activations(kernel, outliers, size):  # noqa: F811
    x, routes, expert, spec = one_expert(WeightFormat("int4", 128, "float32"), rows=12)
    scales = expert.up.scales.copy()
    scales[outliers] *= size
    expert = replace(expert, up=replace(expert.up, scales=scales), down=ignoring(expert.down, np.array(outliers)))
    assert_as_accurate_as_floats(kernel, x, routes, expert, spec)


@pytest.mark.parametrize("format", [MXFP4, WeightFormat("fp8", 128), *CENTRED], ids=str)
def test_a_row_has_the_same_bits_however_many_share_its_expert(kernel, format):  # noqa: F811
    """Many rows, since rounding to bfloat16 hides most changes in the order of a sum."""
    x, routes, expert, spec = one_expert(format, rows=240)
    x[:, [9, 400]] = 300
    x = x.astype(BFLOAT16)
    together = run(kernel, x, routes, [expert], spec)
    for sharing in (1, 2, 4, 5):
        slots = np.arange(len(x), dtype=np.int32)[:, None] // sharing
        weights = jax.tree.map(lambda leaf, count=len(x): np.stack([leaf] * count), kernel.pack(expert))
        np.testing.assert_array_equal(kernel.experts(x, routes._replace(slots=slots), weights, spec), together)


@pytest.mark.parametrize("rows", [1, 20])
def test_every_finite_fp8_code_decodes_exactly_for_bfloat16_rows(kernel, rows):  # noqa: F811
    """The down projection of one unit activation is a column of its weights."""
    format, codes = WeightFormat("fp8"), np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    values = np.zeros((256, 32), codes.dtype)
    values[:, 0] = np.where(np.isnan(codes), codes[0], codes)
    spec = ExpertSpec(32, bias=True, formats=Formats.all(format))
    zeros, unit = Matrix.zeros(format, 32, 256), np.eye(32, dtype=np.float32)[0]
    down = Matrix(format, values, np.ones((256, 1), np.float32))
    expert = replace(random_case(spec, 1, 256, "bfloat16")[2][0], gate=zeros, up=zeros, down=down)
    expert = replace(expert, gate_bias=64 * unit, up_bias=unit / 64, down_bias=np.zeros(256, np.float32))
    routes = Routes(np.zeros((rows, 1), np.int32), np.ones((rows, 1), np.float32))

    y = run(kernel, np.zeros((rows, 256), BFLOAT16), routes, [expert], spec)

    np.testing.assert_array_equal(y.astype(np.float32), [values[:, 0].astype(np.float32)] * rows)


def test_a_nan_or_an_infinity_spoils_only_its_row(kernel):  # noqa: F811
    x, routes, expert, spec = one_expert(MXFP4, rows=4)
    x[0, 9], x[1, 9], x[2] = np.nan, np.inf, 0
    y = run(kernel, x.astype(BFLOAT16), routes, [expert], spec).astype(np.float32)
    assert not np.isfinite(y[:2]).any()
    assert (y[2] == 0).all() and np.isfinite(y[3]).all()


@pytest.mark.parametrize("format", [WeightFormat("fp8", 6), WeightFormat("int8", 6)], ids=str)
def test_scale_blocks_that_fill_no_word(kernel, format):  # noqa: F811
    x, routes, expert, spec = one_expert(format, rows=9)
    assert_as_accurate_as_floats(kernel, x, routes, expert, spec)


def test_every_thread_flushes_subnormals_and_the_caller_keeps_its_own_mode(kernel):  # noqa: F811
    x, routes, expert, spec = one_expert(WeightFormat("float32"), rows=600)
    expert = replace(expert, down=Matrix.of(expert.down.values * np.float32(1e-39)))
    assert not run(kernel, x, routes, [expert], spec).any()
    assert np.float32(1e-30) * np.float32(1e-10) > 0
