"""The GPU kernel without a GPU: its values in the interpreter, its machine code, and the layer lowered for CUDA."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import pytest

from moe_cluster.errors import ConfigError
from moe_cluster.formats import MXFP4, NVFP4, WeightFormat
from moe_cluster.kernels.contract import Projection
from moe_cluster.kernels.select import select_kernel
from moe_cluster.spec import Activation, ExpertSpec, Formats
from tests.kernels import test_contract as contract
from tests.layers import GROUPED_FORMATS, random_expert
from tests.skips import NO_JAX_TRITON

QUANTISED = Formats(WeightFormat("fp8", 128), WeightFormat("int8"), MXFP4)
EXPERTS = {
    "bfloat16": ExpertSpec(192),
    "quantised": ExpertSpec(192, Activation("swigluoai", alpha=1.5, limit=1.25), bias=True, formats=QUANTISED),
    "grouped": ExpertSpec(192, Activation("softcap"), formats=Formats(NVFP4, *GROUPED_FORMATS[2:5:2])),
    "gelu": ExpertSpec(192, Activation("gelu"), gates_on="input", formats=Formats.all(WeightFormat("float16"))),
}


@pytest.fixture(params=[pytest.param("triton", marks=contract.needs_triton)])
def kernel():
    return select_kernel("triton", jax.default_backend(), threads=1)


@pytest.mark.parametrize(("experts", "dtype"), [("quantised", "bfloat16"), ("grouped", "float32"), ("gelu", "float32")])
def test_slots_that_need_several_tiles(kernel, experts, dtype):
    x, routes, weights = contract.random_case(EXPERTS[experts], rows=100, hidden=160, dtype=dtype, slots=3)
    routes.slots[routes.slots == 1] = 2  # and one that needs none
    contract.check(kernel, x, routes, weights, EXPERTS[experts])


def test_rows_without_a_slot_and_a_nan_row(kernel):
    contract.test_rows_without_a_slot_give_zeros_and_a_nan_row_spoils_only_itself(kernel, "bfloat16")


def test_scale_blocks_finer_than_a_product_are_refused(kernel):
    spec = ExpertSpec(64, formats=Formats.all(WeightFormat("int8", 8)))
    with pytest.raises(ConfigError, match="multiples of 16, not int8/8"):
        kernel.pack(random_expert(np.random.default_rng(0), 64, spec))


def test_an_expert_past_four_gigabytes_of_others(kernel):
    """The zeros are never touched, and so take no memory."""
    from moe_cluster.kernels.gpu.grouped import prepare_product
    from moe_cluster.kernels.gpu.launch import interpret

    if not kernel.interpreted:
        pytest.skip("it is for the interpreter")
    last, rng = 2**32 // (256 * 256) + 1, np.random.default_rng(0)
    values, scales = np.zeros((last + 1, 256, 256), np.int8), np.zeros((last + 1, 1, 256), np.float32)
    values[last], scales[last] = rng.integers(-9, 9, (256, 256)), 0.5
    x = rng.integers(-9, 9, (16, 256)).astype(np.float32)
    where = np.arange(16, dtype=np.int32), np.array([last], np.int32)
    y = interpret(*prepare_product(x, *where, Projection(values, scales), WeightFormat("int8")))
    np.testing.assert_array_equal(y, x @ values[last] / 2)


def for_a_gpu(*arguments):
    """In a process of its own, since this one's Triton is the interpreter."""
    command = [sys.executable, "-m", "tests.kernels.for_a_gpu", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


@contract.needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "scope"),
    [(80, "sample"), (90, "sample"), *(pytest.param(n, "all", marks=pytest.mark.exhaustive) for n in (80, 90))],
)
def test_it_compiles_to_machine_code_that_uses_the_tensor_cores(capability, scope):
    results = for_a_gpu("compile", capability, scope)
    assert len(results) >= 4
    for name, result in results.items():
        assert result["cubin_bytes"] and result["target"].startswith(f"sm_{capability}"), name
        assert result["shared_bytes"] <= 99 << 10, name  # what the smallest GPU since Ampere gives a block
        assert result["uses_tensor_cores"] != result["in_float32"], name


@pytest.mark.skipif(not (find_spec("jax_triton") and find_spec("jax_cuda13_plugin")), reason=NO_JAX_TRITON)
def test_the_layer_lowers_for_cuda_with_no_product_over_all_experts():
    for text in for_a_gpu("lower"):
        assert len(re.findall(r"custom_call @ragged_all_to_all", text)) == 2
        assert len(re.findall(r"custom_call @\S*triton", text)) == 3
        products = re.findall(r"hlo\.(?:dot_general|ragged_dot|convolution).* -> tensor<(\w+)>", text)
        assert products == ["16x20xf32"], "only the router's product may be left to XLA"
        # Nor is a device's stack of five experts decoded, copied or sliced on its way to the kernel.
        users = re.findall(r"stablehlo\.(\w+) .*tensor<5x(?:\d+x){2,3}\w+>", text)
        assert set(users) == {"reshape", "custom_call"}
