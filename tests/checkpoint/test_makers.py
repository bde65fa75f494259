"""What each quantiser and merger really writes, in each of its modes. See tools/makers_exports.py."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import moe_cluster
from moe_cluster.checkpoint import ModelOptions, open_model
from tests import reference
from tests.checkpoints import edit_config

FOLDER = Path(__file__).with_name("exports")
# What rounding leaves of a matrix's length. A zero point that is off by one would leave twice as much, or more.
ROUNDING = {"int4": 0.19, "mxfp4": 0.17, "nvfp4": 0.12, "fp8": 0.04, "int8": 0.01, "bfloat16": 0}


def files_by_export(tool):
    with safe_open(FOLDER / f"{tool}.safetensors", "pt") as opened:
        return {name: json.loads(text) for name, text in sorted(opened.metadata().items())}


def exports(*tools):
    return [(tool, name) for tool in tools for name in files_by_export(tool)]


def tensors_of(tool, export):
    every = load_file(FOLDER / f"{tool}.safetensors").items()
    return {name.partition(".")[2]: tensor for name, tensor in every if name.startswith(f"{export}.")}


def write(folder, tool, export):
    save_file(tensors_of(tool, export), folder / "model.safetensors")
    for name, values in files_by_export(tool)[export].items():
        (folder / name).write_text(json.dumps(values))
    return folder


def rescaled(matrix, target):
    """AWQ moves a factor for each channel from one matrix to the next, before it rounds."""
    for axis in (0, 1) * 3:
        matrix = matrix * (matrix * target).sum(axis, keepdims=True) / (matrix**2).sum(axis, keepdims=True)
    return matrix


@pytest.mark.parametrize(("tool", "export"), exports("auto-round", "gptqmodel", "llm-compressor", "modelopt"))
def test_a_quantisers_export_holds_the_weights_that_went_in(tool, export, tmp_path, caplog):
    model, floats = open_model(write(tmp_path, tool, export)), tensors_of(tool, "float")

    assert model.first_spec.experts.formats.up.quantised
    for index in range(2):
        expert = model.reader(0).expert(index, slice(0, model.first_spec.experts.width))
        stored = model.finder.layer(0, model.first_spec).experts[index]
        for name in ("gate", "up", "down"):
            held = getattr(expert, name)
            values = reference.decode(getattr(stored, name).read(model.finder.tensors))
            right = floats[f"model.layers.0.mlp.experts.{index}.{name}_proj.weight"].float().numpy()
            right = rescaled(right, values) if (tool, export) == ("gptqmodel", "awq") else right
            assert np.linalg.norm(values - right) <= ROUNDING[held.format.element] * np.linalg.norm(right), name
    declared = open_model(tmp_path, ModelOptions(load_format="dummy")).first_spec
    assert str(declared.experts.formats.up) == str(model.first_spec.experts.formats.up)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(("export", "top_k"), [*((name, 2) for name in files_by_export("mergekit")), ("deepseek", 1)])
def test_a_merge_of_dense_models(export, top_k, tmp_path):
    """Each of its architectures keeps the best of a softmax, and renormalises them. DeepSeek's leaves a lone one."""
    tensors = {name.split(".", 4)[4]: tensor.float() for name, tensor in tensors_of("mergekit", export).items()}
    for n, both in enumerate(tensors.get("experts.gate_up_proj", ())):
        tensors[f"experts.{n}.gate_proj.weight"], tensors[f"experts.{n}.up_proj.weight"] = both.chunk(2)
        tensors[f"experts.{n}.down_proj.weight"] = tensors["experts.down_proj"][n]
    x = torch.randn(9, 32, generator=torch.Generator().manual_seed(0))

    def mlp(prefix):
        gate, up, down = (tensors[f"{prefix}.{name}_proj.weight"] for name in ("gate", "up", "down"))
        return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    scores, ids = (x @ tensors["gate.weight"].T).softmax(-1).topk(top_k)
    gates = scores / scores.sum(-1, keepdim=True) if top_k > 1 else scores
    right = sum((gates * (ids == n)).sum(-1, keepdim=True) * mlp(f"experts.{n}") for n in range(4))
    if export == "deepseek-shared":
        right += mlp("shared_experts")
    if export == "qwen2":
        right += (x @ tensors["shared_expert_gate.weight"].T).sigmoid() * mlp("shared_expert")

    edit_config(write(tmp_path, "mergekit", export), num_experts_per_tok=top_k)
    with moe_cluster.load(tmp_path, dtype="float32", mesh="data=1") as experts:
        assert reference.row_error(experts.forward(0, x.numpy()), right.numpy()) < 1e-4


@pytest.mark.parametrize(
    ("tool", "export"),
    [("llm-compressor", "W4A8"), ("modelopt", "w4a8_nvfp4_fp8"), ("gptqmodel", "fp8-block"), ("auto-round", "mixed")],
)
def test_the_rarer_spellings_in_parts_of_their_width(tool, export, tmp_path):
    model = open_model(write(tmp_path, tool, export))
    reader, width = model.reader(0), model.first_spec.experts.width
    step = model.first_spec.experts.formats.down.block
    whole, parts = (
        reader.expert(1, slice(0, width)),
        [reader.expert(1, slice(n, n + step)) for n in range(0, width, step)],
    )
    np.testing.assert_array_equal(np.hstack([part.down.decode() for part in parts]), whole.down.decode())
    np.testing.assert_array_equal(np.vstack([part.up.decode() for part in parts]), whole.up.decode())


def test_eight_bits_under_a_label_of_four_are_never_cut_down(tmp_path):
    settings = files_by_export("llm-compressor")["W4A8"]["config.json"]["quantization_config"]
    edit_config(write(tmp_path, "llm-compressor", "W8A8"), quantization_config=settings)
    with pytest.raises(moe_cluster.CheckpointError, match="more than 4 bits"):
        moe_cluster.load(tmp_path, mesh="data=1")


@pytest.mark.parametrize(
    ("export", "changes", "cause"),
    [
        ("mxfp4", {"data_type": "mx_int"}, "data_type mx_int"),
        ("mxfp4", {"extra_config": {"model.layers.0.mlp.experts.1.up_proj": {"data_type": "mx_int"}}}, "mx_int"),
        ("mxfp4", {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ("default", {"spinquant_config": {"r4": True}}, "spinquant_config"),
        ("default", {"bits": 3}, "bits 3"),
        ("default", {"packing_format": "auto_round:mlx"}, "mlx"),
        ("fp8", {"fmt": "e5m2"}, "e5m2"),
    ],
)
def test_what_auto_round_means_differently_cannot_even_be_ignored(export, changes, cause, tmp_path):
    settings = files_by_export("auto-round")[export]["config.json"]["quantization_config"]
    edit_config(write(tmp_path, "auto-round", export), quantization_config=settings | changes)
    with pytest.raises(moe_cluster.CheckpointError, match=cause):
        open_model(tmp_path, ModelOptions(ignored_settings=tuple(changes)))
