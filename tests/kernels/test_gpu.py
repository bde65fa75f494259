"""The GPU kernel without a GPU: a sample of the contract in the interpreter, and the whole layer lowered for CUDA."""

import importlib.util
import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from moe_cluster.errors import ConfigError
from moe_cluster.formats import MXFP4, NVFP4, WeightFormat
from moe_cluster.kernels.select import select_kernel
from moe_cluster.layer import Choices, Plan, moe
from moe_cluster.layer.weights import abstract_weights
from moe_cluster.spec import Activation, ExpertSpec, Formats
from tests.kernels import test_contract as contract
from tests.layers import GROUPED_FORMATS, layer_spec, plan_on, random_expert

pytestmark = contract.needs_triton

QUANTISED = Formats(WeightFormat("fp8", 128), WeightFormat("int8"), MXFP4)
EXPERTS = {
    "bfloat16": ExpertSpec(192),
    "quantised": ExpertSpec(192, Activation("swigluoai", alpha=1.5, limit=1.25), bias=True, formats=QUANTISED),
    "grouped": ExpertSpec(192, Activation("softcap"), formats=Formats(NVFP4, *GROUPED_FORMATS[2:5:2])),
    "gelu": ExpertSpec(192, Activation("gelu"), gates_on="input", formats=Formats.all(WeightFormat("float16"))),
}


@pytest.fixture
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


@pytest.mark.parametrize("platform", ["cuda", "gpu"])
def test_auto_picks_it_on_a_gpu(platform):
    assert select_kernel("auto", platform, threads=1).name == "triton"


class OnGpu(Plan):
    platform = "gpu"


@pytest.fixture
def an_h100(monkeypatch):
    """Without a GPU, JAX 0.10 assumes one of these. Later versions ask the mesh, and ours is of CPU devices."""
    if jax.default_backend() != "gpu" and importlib.util.find_spec("jax._src.gpu_info"):
        monkeypatch.setattr("jax._src.gpu_info.get_device_kind", lambda: "NVIDIA H100")


def lowered_for_cuda(experts):
    spec = layer_spec(hidden=256, num_experts=20, experts=experts, dtype="bfloat16")
    plan = plan_on("attn_dp=4", spec, Choices("gmm_ep", "all_to_all", "xla"))
    plan = OnGpu(**vars(replace(plan, kernel=select_kernel("auto", "gpu", threads=1))))
    traced = moe.trace(jax.ShapeDtypeStruct((64, spec.hidden), spec.dtype), abstract_weights(plan), plan)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("experts", EXPERTS.values(), ids=EXPERTS)
def test_the_layer_lowers_for_cuda_with_no_product_over_all_experts(experts, an_h100):
    text = lowered_for_cuda(experts)

    assert len(re.findall(r"custom_call @ragged_all_to_all", text)) == 2
    assert len(re.findall(r"custom_call @\S*triton", text)) == 2
    products = re.findall(r"hlo\.(?:dot_general|ragged_dot|convolution).* -> tensor<(\w+)>", text)
    assert products == ["16x20xf32"], "only the router's product may be left to XLA"
    # Nor is a device's stack of five experts decoded, copied or sliced on its way to the kernel.
    users = re.findall(r"stablehlo\.(\w+) .*tensor<5x(?:\d+x){2,3}\w+>", text)
    assert set(users) == {"reshape", "custom_call"}
