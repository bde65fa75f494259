"""`--activations` through a whole layer, and where it is refused."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest

import moe_cluster
from benchmarks.tpu.lowering import stand_in_mesh
from moe_cluster.errors import ConfigError
from moe_cluster.formats import MXFP4, WeightFormat
from moe_cluster.layer import Choices, make_plan, moe, shard_weights
from moe_cluster.layer.plan import round_activations
from moe_cluster.runtime.warmup.probe import TOLERANCE
from moe_cluster.spec import ExpertSpec, Formats, MeshShape
from tests import reference
from tests.layers import and_fused_ep, layer_spec, plan_on, random_layer, random_tokens

INT8, FP8 = WeightFormat("int8"), WeightFormat("fp8")


def in_format(format, **changes):
    return layer_spec(experts=ExpertSpec(128, formats=Formats.all(format)), **changes)


@and_fused_ep
def test_every_path_rounds_its_routed_experts_and_leaves_a_float_shared_one_exact(path):
    spec = in_format(INT8, shared=ExpertSpec(128))
    plan, host, x = (
        plan_on("attn_dp=2", spec, replace(path, activations="int8")),
        random_layer(spec),
        random_tokens(16, spec),
    )
    error = reference.row_error(moe(x, shard_weights(host, plan), plan), reference.layer(x, host, spec))
    assert 1e-3 < error < TOLERANCE["int8"] / 2
    assert plan.kernel.name.endswith("with int8 activations")


@pytest.mark.parametrize("quantize", ["int8", "int4", "mxfp4", "nvfp4"])
def test_load_takes_the_option_and_one_device_agrees_with_two(quantize, tmp_path):
    config = {"model_type": "olmoe", "dtype": "float32", "hidden_size": 64, "intermediate_size": 96}
    config |= {"num_hidden_layers": 1, "num_experts": 8, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    exact, one, two = (
        moe_cluster.load(tmp_path, load_format="dummy", quantize=quantize, mesh=mesh, activations=activations)
        for mesh, activations in (("data=1", None), ("data=1", "int8"), ("attn_dp=2", "int8"))
    )
    x = np.random.default_rng(0).normal(size=(9, exact.describe().layer(0).hidden)).astype(np.float32)
    assert 1e-3 < reference.row_error(one.forward(0, x), exact.forward(0, x)) < TOLERANCE["int8"]
    assert reference.row_error(two.forward(0, x), one.forward(0, x)) < 1e-4


@pytest.mark.parametrize(
    ("format", "choices", "cause"),
    [
        (WeightFormat(), Choices(activations="int8"), "these are bfloat16; add --quantize"),
        (FP8, Choices(activations="int8"), "these are fp8"),
        (FP8, Choices(activations="fp8"), "a CPU has no fp8"),
        (WeightFormat("int8", 12), Choices(activations="int8"), "multiples of 8"),
        (INT8, Choices(kernel="xla", activations="int8"), "the xla kernel has no 8-bit"),
    ],
)
def test_what_a_cpu_cannot_round_is_refused(format, choices, cause):
    with pytest.raises(ConfigError, match=cause):
        plan_on("data=1", in_format(format), choices)


@pytest.mark.parametrize(
    ("chip", "activations", "format", "cause"),
    [
        ("v6e", "fp8", FP8, "v6e is no faster in fp8"),
        ("v7x", "int8", INT8, "v7x is no faster in int8"),
        ("v7x", "fp8", WeightFormat("fp8", 128), "sums 256 inputs"),
        ("v6e", "int8", WeightFormat("int4", 128), "sums 256 inputs"),
        ("v5e", "int8", MXFP4, "these are mxfp4"),
        ("v5e", "int8", WeightFormat("int8", zero_point=True), "nine bits"),
    ],
)
def test_what_a_tpu_cannot_round_is_refused(chip, activations, format, cause):
    with pytest.raises(ConfigError, match=cause):
        make_plan(in_format(format), stand_in_mesh(chip, MeshShape()), Choices(activations=activations))


def test_an_unknown_type_is_refused():
    with pytest.raises(ConfigError, match=r"activations.*int8.*'int4'"):
        Choices(activations="int4")


def test_in_a_model_of_mixed_formats_the_layers_that_cannot_be_rounded_stay_exact(caplog):
    with caplog.at_level(logging.WARNING):
        plans = round_activations([plan_on("data=1", in_format(format)) for format in (FP8, MXFP4)], "int8")
    assert [plan.kernel.activations for plan in plans] == [None, "int8"]
    assert "these are fp8" in caplog.text
