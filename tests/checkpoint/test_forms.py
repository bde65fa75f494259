"""Checkpoints as people really have them give the same layer."""

import json
import pickle

import huggingface_hub
import numpy as np
import pytest

import moe_cluster
from benchmarks.stores import COMMIT, MockStore
from moe_cluster.checkpoint import ModelOptions, open_model
from tests.checkpoints import block_output, edit_config, edit_tensors, moe_blocks, tiny_model, write_tiny
from tests.hub import use_hub
from tests.reference import row_error


def contents(name, **options):
    """Layer 2, as a host that was sent the model would read it."""
    model = pickle.loads(pickle.dumps(open_model(name, ModelOptions(**options))))
    reader = model.reader(2)
    experts = [reader.expert(index, slice(8, 24)) for index in (0, 7)]
    matrices = [matrix.values for expert in experts for matrix in (expert.gate, expert.up, expert.down)]
    return model.specs[2], [array.tolist() for array in (reader.router().weight, *matrices)]


@pytest.fixture(scope="module")
def expected(pristine):
    return contents(pristine / "single")


def test_shards_with_an_index_and_only_those_that_are_needed(sharded, expected):
    assert contents(sharded) == expected
    files = json.loads((sharded / "model.safetensors.index.json").read_text())["weight_map"]
    unneeded = set(files.values()) - {file for name, file in files.items() if "layers.2.mlp" in name}
    assert unneeded
    for file in unneeded:
        (sharded / file).unlink()
    assert contents(sharded, layers=(2,)) == expected


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model.", ""])
def test_a_prefix_and_a_nested_text_config(single, expected, prefix):
    edit_tensors(single, lambda name, tensor: {name.replace("model.", prefix): tensor})
    text = json.loads((single / "config.json").read_text())
    (single / "config.json").write_text(json.dumps({"model_type": "wrapper", "hidden_size": 7, "text_config": text}))
    assert contents(single) == expected


def test_an_unusual_prefix_is_served_with_a_warning(single, expected, caplog):
    edit_tensors(single, lambda name, tensor: {f"_orig_mod.{name}": tensor})
    assert contents(single) == expected
    assert "unusual prefix _orig_mod.model." in caplog.text


@pytest.mark.parametrize("declared", [True, False])
def test_layers_with_other_counts_and_widths(tmp_path, declared, caplog):
    sizes = {"num_local_experts": 6, "moe_intermediate_size": 48}
    whole, pruned = write_tiny("qwen3_moe", tmp_path), tiny_model("qwen3_moe", num_experts=6, **sizes)
    whole.model.layers[2].mlp = pruned.model.layers[2].mlp
    whole.save_pretrained(tmp_path)
    edit_config(tmp_path, per_layer_config={"2": sizes} if declared else None)
    x = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)

    with moe_cluster.load(tmp_path, mesh="attn_dp=4") as experts:
        assert [(info.num_experts, info.width) for info in experts.describe().layers] == [(8, 32), (6, 48)]
        for layer, block in moe_blocks(whole).items():
            assert row_error(experts.forward(layer, x), block_output(block, x)) < 1e-4
    assert ("has 6 experts of width 48, but the config says 8 of 32" in caplog.text) != declared


def test_the_spellings_of_transformers_4(single, expected):
    edit_config(single, num_local_experts=None, num_experts=8, dtype=None, torch_dtype="float32")
    assert contents(single) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_windows_line_ends(sharded, expected, encoding):
    for path in sharded.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert contents(sharded) == expected


def test_symbolic_links_and_spaces(sharded, expected, tmp_path):
    (links := tmp_path / "my [models]" / "qwen 3").mkdir(parents=True)
    for path in sharded.iterdir():
        (links / path.name).symlink_to(path)
    assert contents(links) == contents(links / "config.json") == contents(f"file://{links}") == expected


def test_a_url_is_read_in_ranges(single, expected):
    with MockStore(single) as store:
        assert contents(f"{store.url}/model/") == expected
    assert sum(store.sent) < (single / "model.safetensors").stat().st_size / 8


@pytest.mark.parametrize("model_type", ["llama4_text", "gpt_oss", "granitemoe"])
def test_a_whole_expert_from_a_url_costs_exactly_its_bytes(model_type, tmp_path):
    write_tiny(model_type, tmp_path)
    model = open_model(f"file://{tmp_path}")
    sampled = model.bytes_read
    model.reader(1).expert(3, slice(0, 96))
    assert model.bytes_read - sampled == 4 * (3 * 64 * 96 + (2 * 96 + 64) * (model_type == "gpt_oss"))


def test_a_gated_model_on_the_hub_at_a_revision(sharded, expected, tmp_path, monkeypatch):
    with MockStore(sharded, token="secret") as store:
        use_hub(store.url, tmp_path, monkeypatch)
        with pytest.raises(moe_cluster.CheckpointError, match=r"acme/tiny: the model is gated; .*HF_TOKEN"):
            open_model("acme/tiny", ModelOptions(revision="v2", token="wrong"))
        with pytest.raises(moe_cluster.CheckpointError, match="no such revision"):
            open_model("acme/tiny", ModelOptions(revision="v9", token="secret"))

        assert contents("acme/tiny", revision="v2", token="secret") == expected
        assert not list((tmp_path / "cache").rglob("*.safetensors"))
        model = open_model("acme/tiny", ModelOptions(revision="v2", token="secret"))
        model.download()
        assert "secret" not in repr(model)

    assert contents("acme/tiny", revision=COMMIT) == expected  # the hub has gone
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert contents("acme/tiny", revision="v2") == expected


@pytest.mark.parametrize("quantize", [None, "mxfp4"])
def test_dummy_weights_need_only_the_config_and_do_not_depend_on_the_mesh(single, quantize):
    (single / "model.safetensors").unlink()
    x = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)
    alone, split = (
        moe_cluster.load(single, load_format="dummy", quantize=quantize, mesh=mesh)
        for mesh in ("data=1", "attn_dp=2,model=2")
    )

    assert alone.describe().layer(2).weight_format == (quantize or "float32")
    assert 0.05 < alone.forward(2, x).std() < 5
    np.testing.assert_allclose(split.forward(2, x), alone.forward(2, x), atol=1e-5)
