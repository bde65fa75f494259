"""`--activations`: every kernel that rounds rows, against the same rounding done in NumPy."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from moe_cluster.formats import MXFP4, NVFP4, STORAGE, Matrix, WeightFormat
from moe_cluster.kernels.contract import Routes
from moe_cluster.runtime.warmup.probe import TOLERANCE
from moe_cluster.spec import Activation, ExpertSpec, Formats
from tests import reference
from tests.kernels.test_contract import NATIVE, PALLAS, kernel, random_case, run  # noqa: F401 (a fixture)
from tests.layers import GROUPED_FORMATS

INT8, INT4, FP8 = WeightFormat("int8"), WeightFormat("int4", 32, "bfloat16"), WeightFormat("fp8")
ON_CPU = [INT8, MXFP4, *GROUPED_FORMATS, WeightFormat("int8", 48), WeightFormat("int4", 8)]
native = pytest.mark.parametrize("kernel", NATIVE, indirect=True)


@pytest.fixture
def integers(kernel):  # noqa: F811
    return replace(kernel, activations="int8")


def rounded(row, block, activations):
    parts = []
    for part in np.split(row, range(block, len(row), block)):
        scale = np.abs(part).max() / {"int8": 127, "fp8": 448}[activations] or 1
        codes = np.rint(part / scale) if activations == "int8" else (part / scale).astype(ml_dtypes.float8_e4m3fn)
        parts.append(codes.astype(np.float64) * scale)
    return np.concatenate(parts)


def expected(x, routes, experts, block_of, activations="int8"):
    """For gated SiLU experts without biases."""

    def product(row, matrix):
        order = np.arange(len(row)) if matrix.order is None else matrix.order
        return reference.decode(matrix)[:, order] @ rounded(row[order], block_of(matrix.format), activations)

    y = np.zeros(x.shape)
    for (row, choice), slot in np.ndenumerate(routes.slots):
        if slot >= 0:
            own, expert = x[row].astype(np.float64), experts[slot]
            gate, up = product(own, expert.gate), product(own, expert.up)
            y[row] += routes.gates[row, choice] * product(gate / (1 + np.exp(-gate)) * up, expert.down)
    return y


def on_cpu(format):
    return math.gcd(format.block or 32, 32)


def check(kernel, x, routes, experts, spec, block_of=on_cpu):  # noqa: F811
    """A value that lies between two codes may round either way, so only most rows equal the reference."""
    y, activations = run(kernel, x, routes, experts, spec), kernel.activations
    routed = (routes.slots >= 0).any(axis=1)
    right = expected(x, routes, experts, block_of, activations)[routed]
    errors = np.linalg.norm(y[routed] - right, axis=1) / np.linalg.norm(right, axis=1)
    assert np.percentile(errors, 75) < 1e-5
    assert errors.max() < TOLERANCE[activations] / 10
    assert 1e-3 < reference.row_error(y, reference.routed(x, experts, spec, *routes)) < TOLERANCE[activations]


@native
@pytest.mark.parametrize("format", ON_CPU, ids=str)
def test_every_format_at_every_group_size(integers, format):
    spec = ExpertSpec(160, formats=Formats.all(format))
    x, routes, experts = random_case(spec, rows=41, hidden=328, dtype="float32", slots=9, top_k=1)
    slots = np.repeat(np.arange(9, dtype=np.int32), [*range(8), 13])[:, None]
    check(integers, x, routes._replace(slots=slots), experts, spec)


@native
@pytest.mark.parametrize(
    "formats",
    [Formats(NVFP4, INT8, INT4), Formats(*[replace(INT4, zero_point=True, reordered=True)] * 2, MXFP4)],
    ids=["mixed", "reordered"],
)
def test_projections_that_cannot_share_a_rounded_row(integers, formats):
    spec = ExpertSpec(64, formats=formats)
    check(integers, *random_case(spec, rows=20, hidden=96, dtype="float32"), spec)


@native
@pytest.mark.parametrize("gated", [True, False])
def test_biases_other_activations_and_bfloat16_rows(integers, gated):
    formats = Formats(MXFP4 if gated else WeightFormat(), MXFP4, MXFP4)
    spec = ExpertSpec(96, Activation("gelu"), bias=True, gates_on="input", formats=formats, gated=gated)
    x, routes, experts = random_case(spec, rows=20, hidden=96, dtype="bfloat16")
    y = run(integers, x, routes, experts, spec)
    assert reference.row_error(y, reference.routed(x, experts, spec, *routes)) < TOLERANCE["int8"] / 2


@native
@pytest.mark.parametrize("format", [INT8, MXFP4, INT4, *GROUPED_FORMATS[-2:]], ids=str)
def test_the_largest_codes_times_the_largest_values_do_not_saturate(integers, format):
    """Each output has one code throughout, and each block of a row is flat, so rounding changes nothing."""
    codes = np.repeat(np.arange(256, dtype=np.uint8)[:, None], 64 // format.per_item, axis=1)
    blocks, top = (256, format.blocks(64)), 128 if format.element == "int8" else 8
    scales = np.full(blocks, 127 if format == MXFP4 else 1, format.scale_dtype)
    zero_points = np.where(np.indices(blocks)[0] // 16 % 2, -top, top - 1).astype(np.int8)
    down = Matrix(format, codes.view(STORAGE[format.element]), scales, zero_points if format.zero_point else None)
    spec = ExpertSpec(64, bias=True, formats=Formats.all(format))
    x, _, (expert,) = random_case(spec, rows=8, hidden=256, dtype="float32", slots=1)
    zeros, flat = Matrix.zeros(format, 64, 256), np.ones(64, np.float32)
    expert = replace(expert, gate=zeros, up=zeros, down=down, gate_bias=64 * flat, down_bias=np.zeros(256, np.float32))
    experts = [replace(expert, up_bias=sign * flat) for sign in (1, -1, 1, -1)]
    routes = Routes(np.repeat(np.arange(4, dtype=np.int32), [1, 1, 6, 6])[:, None], np.ones((14, 1), np.float32))
    x = np.zeros((14, 256), np.float32)
    right = reference.routed(x, experts, spec, *routes)
    np.testing.assert_allclose(run(integers, x, routes, experts, spec), right, rtol=1e-5, atol=1e-2)


@native
@pytest.mark.parametrize("format", [INT8, NVFP4, GROUPED_FORMATS[2]], ids=str)
def test_a_row_has_the_same_bits_however_many_share_its_expert_and_whatever_they_hold(integers, format):
    spec, counts = ExpertSpec(64, formats=Formats.all(format)), [1, 2, 3, 4, 5, 7, 20]
    x, routes, experts = random_case(spec, rows=sum(counts), hidden=640, dtype="float32", slots=1, top_k=1)
    routes = Routes(np.repeat(np.arange(7, dtype=np.int32), counts)[:, None], np.ones_like(routes.gates))
    last = np.cumsum(counts) - 1
    x *= 1e4
    x[last] = x[0] / 1e4

    y = run(integers, x, routes, experts * 7, spec)

    np.testing.assert_array_equal(y[last], y[[0] * 7])


@pytest.mark.parametrize("kernel", [*NATIVE, PALLAS], indirect=True)
def test_outliers_and_tiny_rows_stay_finite_and_a_nan_spoils_only_its_row(integers):
    spec = ExpertSpec(128, formats=Formats.all(INT8))
    x, routes, experts = random_case(spec, rows=9, hidden=128, dtype="float32", slots=1, top_k=1)
    routes.slots[:] = 0
    x[:5] *= np.float32([[1e-12], [1e-30], [1e-37], [1e-42], [0]])
    x[5, 3], x[6, 70], x[7, 9], x[8, 9] = 1e5, -1e15, np.nan, np.inf

    y = run(integers, x, routes, experts, spec)

    right = reference.routed(x[:7], experts, spec, routes.slots[:7], routes.gates[:7])
    assert reference.row_error(y[[0, 5, 6]], right[[0, 5, 6]]) < TOLERANCE["int8"]
    assert np.abs(y[1:5]).max() < 1e-37
    assert not np.isfinite(y[7:]).any()


@pytest.mark.parametrize("kernel", [PALLAS], indirect=True)
@pytest.mark.parametrize(
    ("activations", "formats"),
    [
        ("int8", Formats.all(INT8)),
        ("int8", Formats(*[WeightFormat("int4", 256, "float16", zero_point=True)] * 2, WeightFormat("int8", 128))),
        ("fp8", Formats(FP8, WeightFormat("int4", 256), WeightFormat("fp8", 256))),
    ],
    ids=str,
)
def test_the_tpu_kernel_rounds_runs_of_512_inputs(kernel, activations, formats):  # noqa: F811
    spec = ExpertSpec(256, formats=formats)
    case = random_case(spec, rows=16, hidden=640, dtype="float32", slots=2, top_k=1)
    check(replace(kernel, activations=activations), *case, spec, lambda format: min(format.block or 512, 512))
