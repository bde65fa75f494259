"""The main families against transformers' own blocks. tests/integrations/test_census.py has all the families."""

import json

import numpy as np
import pytest
import transformers

import moe_cluster
from moe_cluster.checkpoint import Config, Family, Names, family, open_model, register_family
from moe_cluster.checkpoint.families import BUILT_IN
from moe_cluster.spec import Routing
from tests.checkpoints import block_output, edit_config, edit_tensors, moe_blocks, tiny_model, write_tiny
from tests.reference import row_error

MAIN = [
    "granitemoe",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "olmoe",
    "deepseek_v2",
    "deepseek_v3",
    "glm4_moe",
    "gpt_oss",
    "llama4_text",
]
X = np.random.default_rng(0).normal(size=(13, 64)).astype(np.float32)


def check(folder, model, mesh="data=1"):
    blocks = moe_blocks(model)
    with moe_cluster.load(folder, mesh=mesh, exchange="all_to_all") as experts:  # XLA's path, on several devices
        assert [info.layer for info in experts.describe().layers] == list(blocks)
        for layer, block in blocks.items():
            assert row_error(experts.forward(layer, X), block_output(block, X)) < 1e-4


@pytest.mark.parametrize("model_type", MAIN)
def test_the_hubs_layout_and_the_fused_one(model_type, tmp_path):
    model = write_tiny(model_type, tmp_path / "hub")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    check(tmp_path / "hub", model)
    check(tmp_path / "fused", model)


@pytest.mark.parametrize("model_type", MAIN)
def test_on_a_mixed_mesh(model_type, tmp_path):
    check(tmp_path, write_tiny(model_type, tmp_path), "attn_dp=2,expert=2,model=2")


@pytest.mark.parametrize("model_type", sorted(set(BUILT_IN) & set(transformers.CONFIG_MAPPING) - {"llama4", "step3p7"}))
def test_a_key_that_is_left_out_means_what_it_means_to_transformers(model_type):
    sizes = {"num_local_experts": 256, "moe_intermediate_size": 32}
    whole = Config.of(transformers.AutoConfig.for_model(model_type).to_dict(), "").values
    whole = {**whole, **sizes, "num_experts_per_tok": Config(whole).get("num_experts_per_tok", 2)}
    optional = ("norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group", "n_shared_experts", "hidden_act")
    optional += ("first_k_dense_replace", "mlp_layer_types", "moe_layers", "decoder_sparse_step", "swiglu_limit")
    known = BUILT_IN[model_type]
    full, short = (
        Config(values, defaults=known.defaults).of_layer(3)
        for values in (whole, {k: v for k, v in whole.items() if k not in optional})
    )
    assert known.spec(short, "float32") == known.spec(full, "float32")
    assert known.moe_layers(short) == known.moe_layers(full)


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh"])
def test_the_configs_activation(activation, tmp_path):
    check(tmp_path, write_tiny("qwen2_moe", tmp_path, hidden_act=activation))


def test_kimi_k2_and_a_prediction_layer_after_the_last(tmp_path):
    model = write_tiny("deepseek_v3", tmp_path)
    edit_config(tmp_path, model_type="kimi_k2", auto_map={"AutoConfig": "configuration.Config"})
    (tmp_path / "configuration.py").write_text("raise SystemExit('code from the repository ran')")
    edit_tensors(tmp_path, lambda name, tensor: {name: tensor, name.replace("layers.2.", "layers.3."): tensor})
    check(tmp_path, model)


def test_llama4_with_its_vision_tower(tmp_path):
    text = tiny_model("llama4_text")
    vision = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 28, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
    whole = transformers.Llama4ForConditionalGeneration(
        transformers.Llama4Config(text_config=text.config.to_dict(), vision_config=vision)
    )
    whole.language_model.load_state_dict(text.state_dict())
    whole.save_pretrained(tmp_path)
    assert "text_config" in json.loads((tmp_path / "config.json").read_text())
    check(tmp_path, text)


@pytest.fixture
def renamed_olmoe(tmp_path, monkeypatch):
    monkeypatch.setattr(family, "_families", {})
    model = write_tiny("olmoe", tmp_path / "model")
    edit_config(tmp_path / "model", model_type="acme")
    edit_tensors(tmp_path / "model", lambda name, tensor: {name.replace(".mlp.", ".moe."): tensor})
    return tmp_path / "model", model


ACME = Family(lambda config: Routing(config.count("num_experts_per_tok")), Names(blocks=("moe",)), "intermediate_size")


def test_an_unknown_architecture_is_told_how_to_add_itself(renamed_olmoe):
    with pytest.raises(moe_cluster.CheckpointError, match=r"'acme'; known: .*gpt_oss.*register_family"):
        open_model(renamed_olmoe[0])
    register_family("acme", ACME)
    check(*renamed_olmoe)


def test_a_family_from_an_entry_point(renamed_olmoe, tmp_path, monkeypatch):
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[moe_cluster.families]\nacme = {__name__}:ACME\n")
    monkeypatch.syspath_prepend(tmp_path)
    check(*renamed_olmoe)
