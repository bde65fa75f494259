"""Settings that are not known are all named at once, and the user may go on without them."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import moe_cluster
from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.cli.main import COMMANDS, parse
from moe_cluster.cli.serve import config_from
from moe_cluster.integrations.transformers import from_pretrained
from moe_cluster.service.checks import open_served
from tests.checkpoints import edit_config, edit_tensors

X = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)
GROUP = {"targets": ["re:.*down_proj"], "weights": {"type": "int", "num_bits": 8, "tint": "blue"}, "hue": 2}


def write_adapter(folder, **settings):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2} | settings))
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    save_file({name: torch.zeros(2, 64)}, folder / "adapter_model.safetensors")
    return str(folder)


def test_one_message_names_those_of_every_file_and_its_flag_is_enough(single, tmp_path, caplog):
    right = moe_cluster.load(single, mesh="data=1").forward(2, X)
    settings = {"quant_method": "compressed-tensors", "shade\n": 1, "config_groups": {"down": GROUP}}
    edit_config(single, swiglu_limit=7.0, per_layer_config={"2": {"router_bias": True}}, quantization_config=settings)
    adapter = write_adapter(tmp_path / "adapter", made_by="a trainer", unused=None)
    keys = ["hue", "made_by", "router_bias", "shade\n", "swiglu_limit", "tint"]

    with pytest.raises(moe_cluster.CheckpointError) as raised:
        open_model(single, ModelOptions(adapter=adapter))
    assert sorted(json.loads(key) for key in re.findall(r'("[^"]+"): ', str(raised.value))) == keys
    assert "\n" not in str(raised.value)
    with pytest.raises(moe_cluster.CheckpointError, match=r'\("tint": "blue"\); .*--ignore-setting tint$'):
        moe_cluster.load(single, adapter=adapter, ignore_setting=keys[:-1])

    experts = moe_cluster.load(single, mesh="data=1", adapter=adapter, ignore_setting=keys)
    np.testing.assert_array_equal(experts.forward(2, X), right)
    assert re.search('"swiglu_limit": 7.0.*"made_by".*they are ignored', caplog.text)


@pytest.mark.parametrize("key", ["use_dora", "alora_invocation_tokens", "layer_replication"])
def test_one_that_is_known_to_change_the_answers_cannot_be_ignored(key, single, tmp_path):
    options = ModelOptions(adapter=write_adapter(tmp_path / "adapter", **{key: [1]}), ignored_settings=(key,))
    with pytest.raises(moe_cluster.CheckpointError, match=f"{key} is .*only a plain LoRA"):
        open_model(single, options)


def test_every_command_that_opens_a_model_takes_the_flag(single, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    edit_config(single, swiglu_limit=7.0, router_bias=True, mlp_bias=True)
    flags = "--ignore-setting", "swiglu_limit, mlp_bias", "--ignore-setting", "router_bias"
    (file := tmp_path / "serve.yaml").write_text("ignore-setting: [swiglu_limit, mlp_bias, router_bias]")
    for given in (flags, ("--config", str(file))):
        assert open_served(config_from(parse(["serve", str(single), *given]))).specs
    for command, *more in (("plan",), ("export", str(tmp_path / "out"), "--without-experts")):
        with pytest.raises(moe_cluster.CheckpointError, match="--ignore-setting mlp_bias,router_bias,swiglu_limit"):
            COMMANDS[command].run(parse([command, str(single), *more]))
        COMMANDS[command].run(parse([command, str(single), *more, *flags]))


def test_an_engine_still_compares_the_experts_of_such_a_model(single):
    edit_config(single, swiglu_limit=7.0)
    experts = moe_cluster.load(single, mesh="data=1", ignore_setting="swiglu_limit")
    from_pretrained(single, experts)
    edit_tensors(single, lambda name, tensor: {name: 2 * tensor} if "0.mlp.experts.3.up" in name else None)
    with pytest.raises(moe_cluster.ConfigError, match="other experts"):
        from_pretrained(single, experts)


def test_qloras_settings_are_harmless_until_an_expert_is_quantised(single):
    edit_config(single, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert not open_model(single).first_spec.experts.formats.up.quantised
    edit_tensors(single, lambda name, tensor: {name: tensor.to(torch.uint8)} if ".experts." in name else None)
    with pytest.raises(moe_cluster.CheckpointError, match="quantised by bitsandbytes"):
        open_model(single)
