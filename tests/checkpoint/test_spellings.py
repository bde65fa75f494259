"""Each reader against samples that its format's own package wrote and decoded. See tools/makers_samples.py."""

import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import moe_cluster
from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.weights import Expert, HostLayer
from tests import reference
from tests.checkpoints import digest_of, edit_config, edit_tensors, write_tiny

HELD_AS = {
    "compressed-int4": "int4/32",
    "compressed-int4-asymmetric": "int4/32 asymmetric",
    "compressed-int4-channel": "int4",
    "compressed-int4-actorder": "int4/32 asymmetric reordered+int4/32 asymmetric",
    "compressed-int8": "int8/32",
    "compressed-int8-asymmetric": "int8/32 asymmetric",
    "compressed-nvfp4": "nvfp4",
    "compressed-mxfp4": "mxfp4",
    "compressed-mxfp8": "fp8/32",
    "modelopt-nvfp4": "nvfp4",
    "modelopt-fp8": "fp8",
    "modelopt-fp8-channel": "fp8",
    "modelopt-mxfp8": "fp8/32",
    "deepseek-v4-mxfp4": "mxfp4",
    "gptq-int4": "int4/32",
    "gptq-int4-actorder": "int4/32 asymmetric reordered+int4/32 asymmetric",
    "gptq-int8-actorder": "int8/32 reordered+int8/32",
    "gptq-int4-channel": "int4 asymmetric",
    "awq-int4": "int4/32 asymmetric",
}
FILE = Path(__file__).with_name("makers.safetensors")
SAMPLES = load_file(FILE)
with safe_open(FILE, "pt") as opened:
    SETTINGS = {name: json.loads(text) for name, text in sorted(opened.metadata().items())}
HIDDEN, WIDTH, EXPERTS = 64, 96, 4
EXPERT = "model.layers.0.mlp.experts.1."
X = np.random.default_rng(0).normal(size=(9, HIDDEN)).astype(np.float32)


def write(folder, *spellings):
    """A layer for each spelling. Odd experts hold the sample, and even ones have its gate and up swapped."""
    tensors = {}
    for layer, spelling in enumerate(spellings):
        block = f"model.layers.{layer}.mlp."
        tensors[f"{block}gate.weight"] = torch.randn(EXPERTS, HIDDEN, generator=torch.Generator().manual_seed(0))
        for name, tensor in SAMPLES.items():
            owner, _, rest = name.partition(".")
            swapped = re.sub("^(gate|up)", lambda found: "up" if found[1] == "gate" else "gate", rest)
            for index in range(EXPERTS if owner == spelling and not rest.endswith("product") else 0):
                tensors[f"{block}experts.{index}.{rest if index % 2 else swapped}"] = tensor.clone()
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_hidden_layers": len(spellings)}
    config = {"model_type": "qwen3_moe", "num_experts": EXPERTS, "num_experts_per_tok": 2, **sizes}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": SETTINGS[spellings[0]]}))
    return folder


def check_values(model, layer, spelling):
    stored = model.finder.layer(layer, model.specs[layer]).experts[1]
    for name in ("gate", "up", "down"):
        values = reference.decode(getattr(stored, name).read(model.finder.tensors))
        product = values @ SAMPLES["inputs"].numpy()[: values.shape[1]]
        np.testing.assert_allclose(product, SAMPLES[f"{spelling}.{name}_proj.product"], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("spelling", SETTINGS)
def test_the_values_are_the_makers_and_the_config_alone_gives_the_format(spelling, tmp_path, caplog):
    model = open_model(write(tmp_path, spelling))

    check_values(model, 0, spelling)
    assert str(model.first_spec.experts.formats) == HELD_AS[spelling]
    assert open_model(tmp_path, ModelOptions(load_format="dummy")).specs == model.specs
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


LAYOUTS = [("data=1", "auto"), ("attn_dp=2,model=2", "auto"), ("model=4", "xla")]
IN_CI = [("compressed-nvfp4", *LAYOUTS[2]), ("gptq-int4-actorder", *LAYOUTS[1]), ("awq-int4", *LAYOUTS[0])]


@pytest.mark.parametrize(
    ("spelling", "mesh", "kernel"),
    [
        pytest.param(*case, marks=() if case in IN_CI else (pytest.mark.slow, pytest.mark.exhaustive))
        for case in ((name, *layout) for name in SETTINGS for layout in LAYOUTS)
    ],
)
def test_the_layer_however_it_is_split(spelling, mesh, kernel, tmp_path):
    model = open_model(write(tmp_path, spelling), ModelOptions(dtype="float32"))
    read = [
        Expert(*(m.read(model.finder.tensors) for m in (stored.gate, stored.up, stored.down)))
        for stored in model.finder.layer(0, model.first_spec).experts
    ]
    expected = reference.layer(X, HostLayer(model.reader(0).router(), read), model.first_spec)

    with moe_cluster.load(tmp_path, dtype="float32", mesh=mesh, kernel=kernel) as experts:
        assert reference.row_error(experts.forward(0, X), expected) < 1e-4


@pytest.mark.parametrize("spelling", SETTINGS)
def test_every_tensor_that_gives_values_is_in_the_digest(spelling, tmp_path):
    """Each is exchanged between gate and up in turn."""
    digest = digest_of(open_model(write(tmp_path / "same", spelling)), 0)
    for name, tensor in SAMPLES.items():
        if name.startswith(f"{spelling}.gate_proj.") and not name.endswith("product"):
            other, end = SAMPLES[name.replace("gate_proj", "up_proj")], name.partition(".")[2]
            folder = write(tmp_path / end, spelling)
            edit_tensors(folder, lambda name, _, end=end, other=other: {name: other} if name == EXPERT + end else None)
            differs = not torch.equal(*(t.flatten().view(torch.uint8) for t in (tensor, other)))
            assert (digest_of(open_model(folder), 0) != digest) == differs, name


def test_modelopts_mixed_precision_declared_beside_the_config(tmp_path):
    spellings = {"modelopt-nvfp4": "NVFP4", "modelopt-fp8": "FP8", "modelopt-mxfp8": "MXFP8"}
    layers = {f"model.layers.{n}.mlp.experts": {"quant_algo": name} for n, name in enumerate(spellings.values())}
    edit_config(write(tmp_path, *spellings), quantization_config=None)
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))

    model = open_model(tmp_path)

    assert open_model(tmp_path, ModelOptions(load_format="dummy")).specs == model.specs
    for layer, spelling in enumerate(spellings):
        check_values(model, layer, spelling)


def test_nvfp4_stacks_as_modelopt_transposes_them_for_llama4(tmp_path):
    def stack(name, owner):
        parts = {end: SAMPLES[f"modelopt-nvfp4.{owner}_proj.weight{end}"] for end in ("", "_scale", "_scale_2")}
        twice = 2 if "gate" in name else 1  # The gate and the up projection are the same matrix.
        stacked = {end: torch.stack([parts[end].repeat(twice, 1).T] * EXPERTS) for end in ("", "_scale")}
        ends = {"": stacked[""], "_weight_scale": stacked["_scale"], "_weight_scale_2": parts["_scale_2"]}
        return {name + end: tensor for end, tensor in ends.items()}

    write_tiny("llama4_text", tmp_path, num_local_experts=EXPERTS)
    edit_tensors(
        tmp_path, lambda name, _: stack(name, "down" if "down" in name else "up") if ".experts." in name else None
    )
    edit_config(tmp_path, quantization_config=SETTINGS["modelopt-nvfp4"])
    reader = open_model(tmp_path).reader(1)

    halves = [reader.expert(3, slice(start, start + 48)) for start in (0, 48)]

    for name, join in (("up", np.vstack), ("down", np.hstack)):
        values = join([reference.decode(getattr(half, name)) for half in halves])
        product = values @ SAMPLES["inputs"].numpy()[: values.shape[1]]
        np.testing.assert_allclose(product, SAMPLES[f"modelopt-nvfp4.{name}_proj.product"], rtol=1e-6, atol=1e-6)


def test_gptqs_second_version_stores_the_zero_point_itself(tmp_path):
    write(tmp_path, "gptq-int4-actorder")
    edit_tensors(tmp_path, lambda name, tensor: {name: tensor + 0x11111111} if name.endswith("qzeros") else None)
    edit_config(tmp_path, quantization_config=None)
    settings = {"bits": 4, "group_size": 32, "sym": False, "desc_act": True, "checkpoint_format": "gptq_v2"}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    check_values(open_model(tmp_path), 0, "gptq-int4-actorder")


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("word", [0x77777777, -0x77777778, 0, -1, "empty", "absent"])
def test_symmetric_gptq_however_its_zero_points_are_stored(word, version, tmp_path):
    def stored(name, tensor):
        if name.endswith("qzeros"):
            return {} if word == "absent" else {name: tensor[:0] if word == "empty" else torch.full_like(tensor, word)}

    edit_tensors(write(tmp_path, "gptq-int4"), stored)
    edit_config(tmp_path, quantization_config=SETTINGS["gptq-int4"] | {"checkpoint_format": version, "format": version})
    check_values(open_model(tmp_path), 0, "gptq-int4")


@pytest.mark.parametrize(
    ("spelling", "label"),
    [
        ("modelopt-nvfp4", None),
        ("modelopt-nvfp4", SETTINGS["modelopt-fp8"]),
        ("compressed-int4-asymmetric", SETTINGS["compressed-int8"]),
        ("compressed-int4-actorder", SETTINGS["compressed-int4"]),
    ],
)
def test_tensors_that_agree_among_themselves_outrank_the_label(spelling, label, tmp_path, caplog):
    edit_config(write(tmp_path, spelling), quantization_config=label)
    check_values(open_model(tmp_path), 0, spelling)
    assert "serving them as they are" in caplog.text


@pytest.mark.parametrize(
    ("spelling", "changes", "cause"),
    [
        ("gptq-int4-actorder", {"sym": True}, "qzeros has zero points that differ.*symmetric"),
        ("gptq-int4", {"bits": 3}, "bits 3"),
        ("gptq-int4", {"rotation": "hadamard"}, "rotation hadamard"),
        ("awq-int4", {"version": "gemv"}, "gemv"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ("modelopt-nvfp4", {"pre_quant_scale": True}, "pre_quant_scale"),
        ("compressed-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_settings_that_cannot_be_honoured_are_named(spelling, changes, cause, tmp_path):
    edit_config(write(tmp_path, spelling), quantization_config=SETTINGS[spelling] | changes)
    with pytest.raises(moe_cluster.CheckpointError, match=cause):
        moe_cluster.load(tmp_path, mesh="data=1")


def spoilt(tensor, value):
    flat = tensor.flatten().float()
    flat[-1] = value
    return flat.to(tensor.dtype).reshape(tensor.shape)


@pytest.mark.parametrize(
    ("spelling", "name", "value", "cause"),
    [
        ("modelopt-nvfp4", "weight_scale", np.nan, "NaN"),
        ("modelopt-nvfp4", "weight_scale_2", np.inf, "infinity"),
        ("modelopt-fp8", "weight", np.nan, "NaN"),
        ("modelopt-mxfp8", "weight_scale", 255, "NaN"),
        ("compressed-mxfp4", "weight_scale", 255, "NaN"),
        ("compressed-nvfp4", "weight_global_scale", 0, "divided"),
        ("compressed-int4", "weight_scale", -np.inf, "infinity"),
        ("awq-int4", "scales", np.nan, "NaN"),
        ("gptq-int4", "g_idx", 0, "32 inputs in each group"),
        ("gptq-int4", "bias", 1, "not zero"),
    ],
)
def test_a_bad_value_is_named(spelling, name, value, cause, tmp_path):
    name = f"{EXPERT}down_proj.{name}"
    edit_tensors(write(tmp_path, spelling), lambda own, tensor: {own: spoilt(tensor, value)} if own == name else None)
    with pytest.raises(moe_cluster.CheckpointError, match=f"{name} .*{cause}"):
        moe_cluster.load(tmp_path, mesh="data=1")


@pytest.mark.parametrize("spelling", SETTINGS)
def test_a_missing_tensor_is_never_made_up(spelling, tmp_path):
    unneeded = ("product", "input_scale", "weight_shape", "bias", *(["g_idx"] if "actorder" not in spelling else []))
    unneeded += ("qzeros",) if SETTINGS[spelling].get("sym") else ()
    for name in SAMPLES:
        if name.startswith(f"{spelling}.up_proj.") and not name.endswith(unneeded):
            end = name.partition(".")[2]
            folder = write(tmp_path / end, spelling)
            edit_tensors(folder, lambda name, _, end=end: {} if name == EXPERT + end else None)
            with pytest.raises(moe_cluster.CheckpointError, match=f"{EXPERT}up_proj"):
                open_model(folder)
