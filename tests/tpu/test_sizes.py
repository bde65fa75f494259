"""What the packed weights and the tiles take, which needs no compiler."""

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.tpu import timing
from benchmarks.tpu.bundles import Loop, innermost_loops
from benchmarks.tpu.models import MODELS, in_format
from moe_cluster.checkpoint.quantize import TARGETS
from moe_cluster.errors import ConfigError
from moe_cluster.formats import WeightFormat
from moe_cluster.kernels.contract import ExpertWeights, Projection
from moe_cluster.kernels.tpu.tiles import MIB, TileLimits, choose_tiles
from moe_cluster.layer import Choices, abstract_weights
from moe_cluster.planning.layout import weight_bytes
from moe_cluster.spec import MeshShape
from tests.layers import layer_spec, plan_on

SMALLEST_VMEM = TileLimits(vmem_bytes=60 * MIB)


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def bfloat16_experts(hidden, width):
    inner, outer = (
        Projection(jax.ShapeDtypeStruct((1, *shape), "bfloat16")) for shape in ((hidden, width), (width, hidden))
    )
    return ExpertWeights(inner, inner, outer)


@pytest.mark.parametrize("model", ["granite", "Qwen3-30B-A3B", "gpt-oss-120b"])
@pytest.mark.parametrize(("format", "share"), [("fp8", 0.53), ("int8", 0.53), ("mxfp4", 0.28)])
def test_weights_stay_quantised(model, format, share):
    def packed(format):
        return nbytes(
            abstract_weights(plan_on("attn_dp=1", in_format(MODELS[model], format), Choices(kernel="pallas"))).experts
        )

    assert packed(TARGETS[format]) <= share * packed(WeightFormat())


@pytest.mark.parametrize("backend", ["gmm_ep", "gmm_tp"])
def test_the_planners_padded_bytes_are_the_packed_ones(backend):
    spec = MODELS["gpt-oss-120b"]
    experts = abstract_weights(plan_on("attn_dp=4", spec, Choices(backend, kernel="pallas"))).experts
    planned = weight_bytes(spec, backend, MeshShape(attn_dp=4), multiple=128)
    assert planned == pytest.approx(nbytes(experts) / 4, rel=0.01)


@settings(max_examples=200)
@given(hidden=st.integers(1, 128), width=st.integers(1, 256), rows=st.integers(1, 32768), share=st.floats(0.001, 1))
def test_tiles_fit_and_cover_any_shape(hidden, width, rows, share):
    hidden, width = 128 * hidden, 128 * width
    tiles = choose_tiles(bfloat16_experts(hidden, width), "bfloat16", rows, share * rows, SMALLEST_VMEM)
    inner, outer = tiles.inner, tiles.outer
    rings = 2 * (2 * inner.depth * hidden * inner.width + outer.depth * width * outer.width)
    assert rings + tiles.rows * (10 * hidden + 2 * width) < SMALLEST_VMEM.vmem_bytes
    assert tiles.rows % tiles.step_rows == 0 and tiles.step_rows % 16 == 0 and tiles.rows > 0
    for blocks, columns in ((inner, width), (outer, hidden)):
        assert blocks.depth >= 2 and blocks.width % 128 == 0
        assert blocks.width <= columns <= blocks.count * blocks.width


def test_the_largest_published_expert_is_read_once_at_8192_tokens_in_the_smallest_vmem():
    assert choose_tiles(bfloat16_experts(7168, 2048), "bfloat16", 8192, 256, SMALLEST_VMEM).rows >= 1.5 * 256


def test_an_expert_that_cannot_fit_is_refused():
    with pytest.raises(ConfigError, match="do not fit 60 MiB"):
        choose_tiles(bfloat16_experts(2**17, 128), "bfloat16", 16, 1, SMALLEST_VMEM)


def test_only_innermost_loops_are_read_from_a_bundle_listing():
    marks = ["  :", "LB: >", "LB: >>", "  : >>", "  :", "  :", "  : >", "  :"]
    listing = "\n".join(f"  {address:#x} {mark} {{ }}" for address, mark in enumerate(marks))
    table = "== CAPACTIY:\nMXU, XLU\n 2 2\n== UTILIZATION:\n" + "".join(f"{n} 0\n" for n in (0, 0, 2, 2, 1, 1, 2, 0))
    assert list(innermost_loops(listing, table)) == [Loop(bundles=4, mxu_share=0.75)]


@pytest.mark.slow
def test_the_timing_benchmark_runs_a_layer_whose_weights_it_made():
    plan = plan_on("attn_dp=2", layer_spec())
    assert timing.seconds_per_step(plan, tokens=5, steps=1) > 0
