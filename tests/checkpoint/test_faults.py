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
        (lambda w: {WEIGHT: w[:, :32].byte(), f"{WEIGHT}_scale": w[:, :4].to(torch.float8_e4m3fn)}, "NVFP4"),
    ],
)
def test_a_wrong_tensor(single, replace, cause):
    edit_tensors(single, lambda name, tensor: replace(tensor) if name == WEIGHT else None)
    refused(single, "model.safetensors", cause)


INT4 = {"format": "pack-quantized", "config_groups": {"g": {"weights": {"type": "int", "num_bits": 4}}}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "quantisation is awq"),
        ({"quantization_config": {"quant_method": "compressed-tensors", **INT4}}, r"pack-quantized \(int4\)"),
        ({"quantization_config": {"quant_method": "quark"}}, "quark with settings"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_experts_per_tok": "3"}, 'num_experts_per_tok is "3"'),
        ({"num_experts_per_tok": 9}, "top_k is 9"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"mlp_only_layers": [0, 1, 2]}, "no MoE layer"),
    ],
)
def test_a_config_that_cannot_be_served(single, changes, cause):
    edit_config(single, **changes)
    refused(single, "config.json", cause)


def test_a_dense_layer_cannot_be_asked_for(single):
    with pytest.raises(moe_cluster.ConfigError, match=r"layers \[1\] are not among .* \[0, 2\]"):
        open_model(single, ModelOptions(layers=(0, 1)))


def test_a_model_that_will_not_fit_is_refused_with_the_figures(single):
    edit_config(single, hidden_size=1024, moe_intermediate_size=1024, num_local_experts=4096, num_hidden_layers=1001)
    with pytest.raises(moe_cluster.ConfigError, match=r"need 48,0\d\d\.\d GiB on this machine, which has [\d.,]+ GiB"):
        moe_cluster.load(single, load_format="dummy", mesh="data=1")
