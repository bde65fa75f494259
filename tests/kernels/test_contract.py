"""One suite for every kernel's `experts`."""

import platform
from dataclasses import replace
from importlib.util import find_spec

import jax
import numpy as np
import pytest

from moe_cluster.errors import ConfigError
from moe_cluster.formats import NVFP4, STORAGE, Matrix, WeightFormat
from moe_cluster.kernels.contract import Routes
from moe_cluster.kernels.cpu import native
from moe_cluster.kernels.select import select_kernel
from moe_cluster.spec import Activation, ExpertSpec, Formats
from tests import reference
from tests.layers import DTYPES, FORMATS, GROUPED_FORMATS, random_expert
from tests.skips import NO_TRITON

PLATFORM = jax.default_backend()
BUILDS = {"x86_64": ["avx512_bf16", "avx512_vnni", "avx512", "avx2"]}.get(platform.machine(), ["neon_dot"])
NATIVE = [f"cpu:{name}" for name in (*BUILDS, "avx512_emulated", "portable")] if PLATFORM == "cpu" else []
PALLAS = pytest.param("pallas", marks=pytest.mark.slow)
# By what is installed, so that an import error of our own fails these tests, and does not skip them.
needs_triton = pytest.mark.skipif(not (find_spec("triton") and find_spec("torch")), reason=NO_TRITON)
# Off a GPU, test_gpu.py has CI's sample of these.
OFF_GPU = [] if PLATFORM == "gpu" else [pytest.mark.slow, pytest.mark.exhaustive]
TRITON = pytest.param("triton", marks=[needs_triton, *OFF_GPU])
KERNELS = ["xla", *NATIVE, PALLAS, TRITON]


@pytest.fixture(params=KERNELS)
def kernel(request):
    family, _, instruction_set = request.param.partition(":")
    if family == "cpu" and instruction_set not in native.instruction_sets():
        pytest.skip(f"this CPU lacks {instruction_set}")
    return select_kernel(request.param, PLATFORM, threads=3)


def run(kernel, x, routes, experts, spec):
    weights = jax.tree.map(lambda *leaves: np.stack(leaves), *map(kernel.pack, experts))
    return np.asarray(jax.jit(kernel.experts, static_argnums=3)(x, routes, weights, spec))


def random_case(spec, rows, hidden, dtype, slots=5, top_k=3):
    rng = np.random.default_rng(0)
    ids, gates = rng.integers(-1, slots, (rows, top_k), np.int32), rng.uniform(0.2, 1, (rows, top_k))
    x = rng.normal(size=(rows, hidden)).astype(DTYPES[dtype])
    return x, Routes(ids, gates.astype(np.float32)), [random_expert(rng, hidden, spec) for _ in range(slots)]


def check(kernel, x, routes, experts, spec):
    y = run(kernel, x, routes, experts, spec)
    assert y.dtype == x.dtype
    assert reference.row_error(y, reference.routed(x, experts, spec, *routes)) < reference.TOLERANCE[x.dtype.name]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_weight_format_at_every_group_size(kernel, format, dtype):
    spec = ExpertSpec(160, bias=True, formats=Formats.all(format))
    x, routes, experts = random_case(spec, rows=28, hidden=288, dtype=dtype, slots=8, top_k=1)
    slots = np.repeat(np.arange(8, dtype=np.int32), np.arange(8))[:, None]  # slot n has n rows
    check(kernel, x, routes._replace(slots=slots), experts, spec)


@pytest.mark.parametrize(("format", "dtype"), [*zip(GROUPED_FORMATS, [*DTYPES] * 3, strict=True)], ids=str)
def test_formats_with_zero_points_or_narrow_scales(kernel, format, dtype):
    test_every_weight_format_at_every_group_size(kernel, format, dtype)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("format", "dtype"), [*zip(GROUPED_FORMATS, [*DTYPES][::-1] * 3, strict=True)], ids=str)
def test_those_formats_in_the_other_dtype(kernel, format, dtype):
    test_every_weight_format_at_every_group_size(kernel, format, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernel", ["xla", *NATIVE], indirect=True)
def test_inputs_in_an_order_of_each_projections_own(kernel, dtype):
    plain = WeightFormat("int4", 32, "float16", zero_point=True)
    reordered = replace(plain, reordered=True)
    spec = ExpertSpec(64, formats=Formats(reordered, reordered, plain))
    check(kernel, *random_case(spec, rows=20, hidden=96, dtype=dtype), spec)


def test_an_expert_without_a_gate(kernel):
    spec = ExpertSpec(80, Activation("relu2"), bias=True, formats=Formats.all(NVFP4), gated=False)
    check(kernel, *random_case(spec, rows=9, hidden=48, dtype="bfloat16"), spec)


@pytest.mark.parametrize("name", ["clamp_silu", "silu_clamp", "softcap"])
def test_activations_with_limits(kernel, name):
    test_every_activation(kernel, name, "output")


@pytest.mark.parametrize("gates_on", ["input", "output"])
@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "swigluoai"])
def test_every_activation(kernel, name, gates_on):
    spec = ExpertSpec(40, Activation(name, alpha=1.5, limit=1.25), bias=True, gates_on=gates_on)
    check(kernel, *random_case(spec, rows=9, hidden=50, dtype="float32"), spec)


@pytest.mark.parametrize(("rows", "hidden", "width"), [(1, 1, 1), (32, 96, 96), (5, 131, 67)])
def test_sizes_that_fit_no_tile(kernel, rows, hidden, width):
    spec = ExpertSpec(width)
    check(kernel, *random_case(spec, rows, hidden, "float32"), spec)


# Thousands of one-row DMAs take Pallas's interpreter minutes, so tests/tpu gives that kernel small tiles instead.
@pytest.mark.parametrize("kernel", [k for k in KERNELS if k is not PALLAS or PLATFORM == "tpu"], indirect=True)
def test_rows_that_fill_several_tiles(kernel):
    spec = ExpertSpec(32)
    check(kernel, *random_case(spec, rows=700, hidden=64, dtype="float32"), spec)


def test_projections_in_different_formats(kernel):
    spec = ExpertSpec(64, formats=Formats(WeightFormat("int8"), WeightFormat("bfloat16"), WeightFormat("fp8", 32)))
    check(kernel, *random_case(spec, rows=12, hidden=64, dtype="bfloat16"), spec)


@pytest.mark.parametrize("format", [*FORMATS[-3:], *GROUPED_FORMATS[:2]], ids=str)
def test_every_finite_code_decodes_exactly(kernel, format):
    """The down projection of one unit activation is a column of its weights."""
    codes = np.arange(256, dtype=np.uint8).view(STORAGE[format.element])
    values = np.zeros((256, 32 // format.per_item), codes.dtype)
    values[:, 0] = np.where(np.isnan(codes.astype(np.float32)), codes[0], codes)
    scales = np.full((256, format.blocks(32)), 125 if format.element == "mxfp4" else 1.875, format.scale_dtype)
    down = Matrix(format, values, scales, factors=np.full((256, 1), 0.5, np.float32) if format == NVFP4 else None)
    spec = ExpertSpec(32, bias=True, formats=Formats(down=format))
    zeros, unit = Matrix.zeros(WeightFormat(), 32, 256), np.eye(32, dtype=np.float32)[0]
    expert = random_expert(np.random.default_rng(0), 256, spec)
    biases = {"gate_bias": 64 * unit, "up_bias": unit / 64, "down_bias": np.zeros(256, np.float32)}
    routes = Routes(np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32))

    y = run(
        kernel,
        np.zeros((1, 256), np.float32),
        routes,
        [replace(expert, gate=zeros, up=zeros, down=down, **biases)],
        spec,
    )

    np.testing.assert_array_equal(y[0], reference.decode(down)[:, 0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_without_a_slot_give_zeros_and_a_nan_row_spoils_only_itself(kernel, dtype):
    spec = ExpertSpec(64, bias=True)
    x, routes, experts = random_case(spec, rows=16, hidden=64, dtype=dtype)
    routes.slots[:4], routes.slots[4] = -1, 0
    clean = run(kernel, x, routes, experts, spec)
    x[:5], routes.gates[routes.slots < 0] = np.nan, np.nan

    y = run(kernel, x, routes, experts, spec)

    assert (y[:4] == 0).all()
    assert np.isnan(y[4].astype(np.float32)).all()
    np.testing.assert_array_equal(y[5:], clean[5:])


@pytest.mark.parametrize("format", [WeightFormat("float32"), WeightFormat("bfloat16")], ids=str)
@pytest.mark.parametrize("kernel", NATIVE, indirect=True)
def test_on_the_cpu_a_long_row_has_the_same_bits_however_many_share_its_expert(kernel, format):
    spec = ExpertSpec(64, formats=Formats.all(format))
    x, routes, experts = random_case(spec, rows=11, hidden=4400, dtype="float32", slots=1, top_k=1)
    routes = Routes(np.repeat(np.arange(3, dtype=np.int32), [1, 2, 8])[:, None], np.ones_like(routes.gates))
    x[:] = x[0]

    y = run(kernel, x, routes, experts * 3, spec)

    np.testing.assert_array_equal(y, y[[-1] * len(y)])
    assert reference.row_error(y, reference.routed(x, experts * 3, spec, *routes)) < reference.TOLERANCE["float32"]


def test_no_routed_row_at_all(kernel):
    spec = ExpertSpec(64)
    x, routes, experts = random_case(spec, rows=8, hidden=64, dtype="float32")
    assert (run(kernel, x, routes._replace(slots=np.full((8, 3), -1, np.int32)), experts, spec) == 0).all()


@pytest.mark.parametrize(
    ("name", "platform", "cause"),
    [("cpu:mmx", "cpu", "cannot run 'mmx'"), ("cpu", "gpu", "cannot run on gpu")],
)
def test_a_kernel_that_cannot_run_is_refused(name, platform, cause):
    with pytest.raises(ConfigError, match=cause):
        select_kernel(name, platform, threads=1)
