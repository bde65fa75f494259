"""Quantised checkpoints keep their values and their size; `--quantize` rounds as its formats specify."""

import logging
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers

import moe_cluster
from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.checkpoint.quantize import TARGETS, encode
from moe_cluster.formats import MXFP4
from tests.checkpoints import (
    block_output,
    edit_config,
    edit_tensors,
    moe_blocks,
    quantise_fp8_blocks,
    randomise_as_mxfp4,
    write_tiny,
)
from tests.reference import TOLERANCE, decode, row_error

MESHES = ["data=1", "attn_dp=2,model=2"]


def tokens(hidden):
    return np.random.default_rng(0).normal(size=(9, hidden)).astype(ml_dtypes.bfloat16).astype(np.float32)


def check(folder, oracle, weight_format, **options):
    layer, block = next(iter(moe_blocks(oracle).items()))
    with moe_cluster.load(folder, [layer], **options) as experts:
        info = experts.describe().layer(layer)
        assert info.weight_format == weight_format
        x = tokens(info.hidden)
        assert row_error(experts.forward(layer, x), block_output(block, x)) < TOLERANCE[info.dtype]


def dequantised(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).float()


@pytest.mark.parametrize(
    ("mesh", "dtype", "kernel"),
    [(MESHES[0], "bfloat16", "auto"), (MESHES[1], "float32", "auto"), (MESHES[1], "bfloat16", "xla")],
)
def test_fp8_with_block_scales(tmp_path, mesh, dtype, kernel):
    write_tiny("deepseek_v3", tmp_path, hidden_size=256, moe_intermediate_size=384, num_hidden_layers=2)
    quantise_fp8_blocks(tmp_path, 128, lambda name: ".experts." in name)  # the shared expert stays float
    check(tmp_path, dequantised(tmp_path), "fp8/128", mesh=mesh, dtype=dtype, kernel=kernel)


def test_fp8_blocks_that_overhang_their_matrix(tmp_path):
    write_tiny("olmoe", tmp_path, hidden_size=160, intermediate_size=200, num_hidden_layers=1)
    quantise_fp8_blocks(tmp_path, 128, lambda name: ".experts." in name)
    stored = {}
    edit_tensors(tmp_path, lambda name, tensor: stored.update({name: tensor.clone()}))
    name = "model.layers.0.mlp.experts.5.down_proj.weight"
    scales = stored[f"{name}_scale_inv"].numpy()[np.arange(160)[:, None] // 128, np.arange(200) // 128]

    down = open_model(tmp_path).reader(0).expert(5, slice(128, 200)).down

    np.testing.assert_array_equal(down.decode(), (stored[name].float().numpy() * scales)[:, 128:])


@pytest.mark.parametrize("mesh", MESHES)
def test_mxfp4_as_gpt_oss_ships_it_and_as_quark_does(tmp_path, mesh, caplog):
    write_tiny("gpt_oss", tmp_path / "openai", num_hidden_layers=2)
    randomise_as_mxfp4(tmp_path / "openai")
    oracle = dequantised(tmp_path / "openai")
    check(tmp_path / "openai", oracle, "mxfp4", mesh=mesh, dtype="bfloat16")

    def per_expert(name, tensor):
        if ".experts." not in name:
            return None
        stem, _, kind = name.rpartition("_")
        suffix = {"blocks": "weight", "scales": "weight_scale", "bias": "bias"}[kind]
        parts = tensor.flatten(2) if kind == "blocks" else tensor
        return {f"{stem.replace('experts.', f'experts.{e}.')}.{suffix}": part for e, part in enumerate(parts)}

    quark, fp4 = shutil.copytree(tmp_path / "openai", tmp_path / "quark"), {"dtype": "fp4", "group_size": 32}
    edit_tensors(quark, per_expert)
    edit_config(
        quark,
        quantization_config={"quant_method": "quark", "global_quant_config": {"weight": fp4, "input_tensors": fp4}},
    )
    with caplog.at_level(logging.INFO):
        check(quark, oracle, "mxfp4", mesh=mesh)
    assert "activations are float32, finer than the fp4" in caplog.text


def quantise_by_row(folder, element, per_tensor, wanted):
    """As compressed-tensors stores it. Returns transformers' model of the values that this stands for."""
    largest, stored = {"fp8": (448, torch.float8_e4m3fn), "int8": (127, torch.int8)}[element]
    exact = shutil.copytree(folder, folder.with_name("exact"))

    def quantise(name, tensor):
        if not wanted(name):
            return None
        scales = (
            (tensor.abs().max()[None] if per_tensor else tensor.abs().amax(1, keepdim=True)) / (largest - 1)
        ).bfloat16()
        scaled = tensor / scales.float()
        return {name: (scaled.round() if element == "int8" else scaled).to(stored), f"{name}_scale": scales}

    def restore(name, tensor):
        return (q := quantise(name, tensor)) and {name: q[name].float() * q[f"{name}_scale"].float()}

    edit_tensors(folder, quantise)
    edit_tensors(exact, restore)
    weights = {
        "type": "int" if element == "int8" else "float",
        "num_bits": 8,
        "strategy": "tensor" if per_tensor else "channel",
    }
    edit_config(
        folder, quantization_config={"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}
    )
    return dequantised(exact)


@pytest.mark.parametrize(("element", "per_tensor"), [("fp8", False), ("fp8", True), ("int8", False)])
def test_scales_per_channel_and_per_tensor(tmp_path, element, per_tensor):
    write_tiny("qwen3_moe", tmp_path / "model")
    oracle = quantise_by_row(tmp_path / "model", element, per_tensor, lambda name: ".experts." in name)
    check(tmp_path / "model", oracle, element, mesh=MESHES[1])


@pytest.mark.parametrize("load_format", ["safetensors", "dummy"])
@pytest.mark.parametrize(
    ("of_experts", "of_others"),
    [
        ("Linear", "re:.*self_attn.*"),
        ("re:.*mlp.experts.*", "Linear"),
        ("model.layers.0.mlp.experts.0.gate_proj", "re:.*_proj"),
    ],
)
def test_the_compressed_tensors_group_that_targets_the_experts_decides(tmp_path, of_experts, of_others, load_format):
    write_tiny("olmoe", tmp_path, hidden_size=256, intermediate_size=128, num_hidden_layers=1)
    quantise_fp8_blocks(tmp_path, 64, lambda name: ".experts." in name)
    blocks = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [64, 64]}
    groups = {
        "before": {"targets": [of_others], "weights": {"type": "int", "num_bits": 4}},
        "experts": {"targets": [of_experts], "weights": blocks},
        "after": {"targets": [of_others], "weights": blocks | {"block_structure": [128, 128]}},
    }
    edit_config(tmp_path, quantization_config={"quant_method": "compressed-tensors", "config_groups": groups})

    model = open_model(tmp_path, ModelOptions(load_format=load_format))

    assert str(model.first_spec.experts.formats.gate) == "fp8/64"


def test_fp8_stacks_with_a_scale_per_channel_as_fbgemm_stores_llama4(tmp_path):
    oracle = write_tiny("llama4_text", tmp_path)

    def quantise(name, tensor):
        if ".experts." not in name:
            return None
        scales = tensor.abs().amax(1, keepdim=True) / 400
        values = (tensor / scales).to(torch.float8_e4m3fn)
        oracle.state_dict()[name].copy_(values.float() * scales)
        return {name: values, f"{name}_scale": scales.mT if "down" in name else scales}

    edit_tensors(tmp_path, quantise)
    edit_config(tmp_path, quantization_config={"quant_method": "fbgemm_fp8"})
    check(tmp_path, oracle, "fp8", mesh=MESHES[1])


@pytest.mark.parametrize(
    ("wanted", "formats"),
    [
        (lambda name: "layers.0.mlp.experts." in name, ["int8", "float32"]),
        (lambda name: ".experts." in name and "down" not in name, ["int8+float32"] * 2),
        (lambda name: ".experts.3." in name, ["float32"] * 2),
    ],
    ids=["layers", "projections", "experts"],
)
def test_each_tensors_own_dtype_decides(tmp_path, wanted, formats):
    write_tiny("qwen3_moe", tmp_path / "model")
    blocks, x = moe_blocks(quantise_by_row(tmp_path / "model", "int8", False, wanted)), tokens(64)
    with moe_cluster.load(tmp_path / "model", mesh="model=2") as experts:
        assert [info.weight_format for info in experts.describe().layers] == formats
        assert (
            max(row_error(experts.forward(layer, x), block_output(block, x)) for layer, block in blocks.items()) < 1e-4
        )


@pytest.mark.parametrize(("stored", "dtype"), [("float16", "float32"), ("bfloat16", "bfloat16")])
def test_sixteen_bit_weights_stay_so(tmp_path, stored, dtype):
    model = write_tiny("mixtral", tmp_path).to(getattr(torch, stored))
    model.save_pretrained(tmp_path)
    assert open_model(tmp_path).first_spec.dtype == dtype
    check(tmp_path, model.float(), stored)


@pytest.mark.parametrize(
    ("quantize", "share", "error"),
    [("fp8", 0.53, 0.08), ("int8", 0.53, 0.03), ("mxfp4", 0.28, 0.3), ("int4", 0.31, 0.2), ("nvfp4", 0.3, 0.25)],
)
def test_quantising_at_load_shrinks_the_weights_and_is_the_same_on_any_mesh(tmp_path, quantize, share, error):
    model = write_tiny("olmoe", tmp_path, hidden_size=512, intermediate_size=384, num_hidden_layers=1)
    x = tokens(512)
    plain = moe_cluster.load(tmp_path, dtype="bfloat16", mesh=MESHES[0])
    alone, split = (moe_cluster.load(tmp_path, quantize=quantize, mesh=mesh) for mesh in MESHES)

    assert alone.runtime.weights.bytes_per_device <= share * plain.runtime.weights.bytes_per_device
    assert row_error(alone.forward(0, x), block_output(moe_blocks(model)[0], x)) < error
    assert row_error(split.forward(0, x), alone.forward(0, x)) < 1e-5


def test_a_checkpoint_is_never_re_quantised(tmp_path):
    write_tiny("gpt_oss", tmp_path)
    randomise_as_mxfp4(tmp_path)
    with pytest.raises(moe_cluster.ConfigError, match="already mxfp4"):
        open_model(tmp_path, ModelOptions(quantize="int8"))


def test_mxfp4_follows_the_ocp_specification():
    """Scale by 2^(floor(log2 peak) - 2), then round to E2M1 as ml_dtypes does: ties to even, saturating."""
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(64, 32)) * 10.0 ** rng.integers(-8, 8, (64, 1))).astype(np.float32)
    values[0], values[1] = np.arange(32) / 4, -np.arange(32) / 4  # every tie, and past 6
    scales = 2.0 ** (np.floor(np.log2(np.abs(values).max(axis=1, keepdims=True))) - 2)
    expected = (values / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float64) * scales
    np.testing.assert_array_equal(decode(encode(values, MXFP4)), expected)


@pytest.mark.parametrize("format", TARGETS.values(), ids=TARGETS)
def test_a_block_of_zeros_stays_zero(format):
    assert (decode(encode(np.zeros((2, 160), np.float32), format)) == 0).all()
