"""A broken checkpoint stops start-up with one line: the file, the cause and the remedy."""

import json
import re

import pytest
import torch

import moe_cluster
from moe_cluster.checkpoint import ModelOptions, open_model
from tests.checkpoints import edit_config, edit_tensors

WEIGHT = "model.layers.2.mlp.experts.5.up_proj.weight"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def refused(folder, file, cause):
    with pytest.raises(moe_cluster.CheckpointError) as caught:
        open_model(folder)
    assert re.fullmatch(f"{re.escape(str(folder / file))}: .*{cause}.*; .+", str(caught.value)), caught.value


def test_a_missing_shard(sharded):
    file = json.loads((sharded / "model.safetensors.index.json").read_text())["weight_map"][WEIGHT]
    (sharded / file).unlink()
    refused(sharded, file, "missing")


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "truncated"),
        ("model.safetensors", lambda data: data[:100], "truncated"),
        ("model.safetensors", lambda data: b"", "truncated"),
        ("model.safetensors", lambda data: POINTER, "Git LFS pointer"),
        ("model.safetensors", lambda data: b"<html>Not Found</html>", "not a safetensors file"),
        ("model.safetensors", lambda data: data[:9] + b"?" + data[10:], "header is damaged"),
        ("config.json", lambda data: data[:-5], "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: POINTER, "Git LFS pointer"),
    ],
)
def test_a_damaged_file(single, file, damage, cause):
    (single / file).write_bytes(damage((single / file).read_bytes()))
    refused(single, file, cause)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_missing_file(single, file):
    (single / file).rename(single / "pytorch_model.bin")
    refused(single, file, "no such file")


@pytest.mark.parametrize(
    ("replace", "cause"),
    [
        (lambda w: {}, f"lacks the tensor {WEIGHT}"),
        (lambda w: {WEIGHT: w.T}, r"has shape \[64, 32\], but the config implies \[32, 64\]"),
        (lambda w: {WEIGHT: w.to(torch.float8_e4m3fn)}, "F8_E4M3 but has no scale"),
        (lambda w: {WEIGHT: w.char(), f"{WEIGHT}_scale": w[:3, :5]}, r"_scale has shape \[3, 5\]"),
        (lambda w: {WEIGHT: w.char(), f"{WEIGHT}_scale": w[:, :1], f"{WEIGHT}_zero_point": w[:, :1]}, "zero_point"),
        (lambda w: {WEIGHT: w.to(torch.float8_e5m2)}, "F8_E5M2"),
        (
            lambda w: {WEIGHT: w[:, :32].byte(), f"{WEIGHT}_scale": w[:, :4].to(torch.float8_e4m3fn)},
            "NVFP4 but has no second",
        ),
    ],
)
def test_a_wrong_tensor(single, replace, cause):
    edit_tensors(single, lambda name, tensor: replace(tensor) if name == WEIGHT else None)
    refused(single, "model.safetensors", cause)


INT3 = {"format": "pack-quantized", "config_groups": {"g": {"weights": {"type": "int", "num_bits": 3}}}}


ROTATION = {"config_groups": {"r": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantisation is hqq"),
        ({"quantization_config": {"quant_method": "compressed-tensors", **INT3}}, r"pack-quantized \(int3\)"),
        ({"quantization_config": {"quant_method": "quark"}}, "quark with settings"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_experts_per_tok": "3"}, 'num_experts_per_tok is "3"'),
        ({"num_experts_per_tok": 9}, "top_k is 9"),
        ({"hidden_act": "mish"}, "mish"),
        ({"quantization_config": {"quant_method": "fp8", "shuffle": True}}, '"shuffle": true'),
        ({"quantization_config": {"quant_method": "compressed-tensors", "transform_config": ROTATION}}, "rotates"),
        ({"swiglu_limit": 7.0}, 'qwen3_moe does not have ."swiglu_limit": 7.0'),
        ({"scoring_func": "sigmoid"}, "scoring_func"),
        ({"score_function": "sigmoid"}, "score_function"),
        ({"routed_scaling_factor": 2.5}, "routed_scaling_factor"),
        ({"routed_scaling_factor": float("nan")}, '"routed_scaling_factor": NaN'),
        ({"model_type": "gpt_oss", "swiglu_limit": float("nan")}, "swiglu_limit is NaN(?! but)"),
        ({"n_group": 4, "topk_group": 2}, "n_group"),
        ({"moe_latent_size": 16}, "moe_latent_size"),
        ({"moe_top_k": 1}, "num_experts_per_tok is 3 but moe_top_k is 1"),
        ({"per_layer_config": {"2": {"swiglu_limit": 1}}}, "swiglu_limit"),
        ({"model_type": "deepseek_v3", "first_k_dense_replace": 0, "routed_scaling_factor": float("inf")}, "Infinity"),
        ({"model_type": "doge"}, "doge is not served, because"),
        ({"mlp_only_layers": [0, 1, 2]}, "no MoE layer"),
    ],
)
def test_a_config_that_cannot_be_served(single, changes, cause):
    edit_config(single, **changes)
    refused(single, "config.json", cause)


def test_keys_that_describe_the_layer_as_it_is_are_accepted(single):
    before = open_model(single).specs
    edit_config(single, scoring_func="softmax", routed_scaling_factor=1.0, n_group=1, swiglu_limit=0, mlp_bias=False)
    assert open_model(single).specs == before


@pytest.mark.parametrize(
    "name",
    [
        "experts.5.up_proj.weight_scale_inv",
        "experts.5.up_proj.bias",
        "experts.5.up_proj.pre_quant_scale",
        "experts.5.up_proj.rotation.weight",
        "experts.8.up_proj.weight",
        "gate.bias",
        "gate.e_score_correction_bias",
        "shared_experts.up_proj.weight",
        "post_norm.weight",
    ],
)
def test_a_tensor_that_has_no_use(single, name):
    name = f"model.layers.2.mlp.{name}"
    edit_tensors(single, lambda own, tensor: {own: tensor, name: tensor} if own == WEIGHT else None)
    refused(single, "model.safetensors", f"{name} is in an MoE block")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("name", "value"), [(WEIGHT, torch.nan), ("model.layers.2.mlp.gate.weight", -torch.inf)])
def test_a_weight_that_is_not_finite(single, name, value, dtype):
    def edit(own, tensor):
        tensor = tensor.to(dtype)
        if own == name:
            tensor[-1, -1] = value
        return {own: tensor}

    edit_tensors(single, edit)
    with pytest.raises(moe_cluster.CheckpointError, match=f"{name} holds a NaN or an infinity"):
        moe_cluster.load(single, mesh="data=1")


def test_two_models_in_one_checkpoint_are_both_named(single):
    edit_tensors(single, lambda name, tensor: {name: tensor, f"language_model.{name}": tensor})
    refused(single, "model.safetensors", r"both model\.layers.* and language_model\.model\.layers")


@pytest.mark.parametrize("changes", [{"mlp_only_layers": [1, 2]}, {"num_hidden_layers": 2}])
def test_experts_that_the_config_leaves_out_are_reported(single, changes, caplog):
    edit_config(single, **changes)
    assert list(open_model(single).specs) == [0]
    assert "layers [2] have experts" in caplog.text


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for name in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(moe_cluster.CheckpointError, match="GGUF is not read"):
            open_model(name)


def test_a_dense_layer_cannot_be_asked_for(single):
    with pytest.raises(moe_cluster.ConfigError, match=r"layers \[1\] are not among .* \[0, 2\]"):
        open_model(single, ModelOptions(layers=(0, 1)))


def test_a_model_that_will_not_fit_is_refused_with_the_figures(single):
    edit_config(single, hidden_size=1024, moe_intermediate_size=1024, num_local_experts=4096, num_hidden_layers=1001)
    with pytest.raises(moe_cluster.ConfigError, match=r"need 48,0\d\d\.\d GiB on this machine, which has [\d.,]+ GiB"):
        moe_cluster.load(single, load_format="dummy", mesh="data=1")
