"""A layer's digest follows its values, and nothing else."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import moe_cluster
from benchmarks.stores import MockStore
from moe_cluster.checkpoint import ModelOptions, open_model
from tests.checkpoints import edit_config, edit_tensors, quantise_fp8_blocks, randomise_as_mxfp4, write_tiny

WIDE = {"hidden_size": 256, "moe_intermediate_size": 64, "intermediate_size": 64}  # so that a sample is only a part


def digest(folder, layer=2, **options):
    return open_model(folder, ModelOptions(**options)).digest(layer)


def test_the_mesh_the_shards_and_the_store_make_no_difference(single, sharded):
    expected = digest(single)
    assert re.fullmatch("[0-9a-f]{16}", expected) and expected != digest(single, 0)
    with MockStore(sharded) as store:
        assert digest(sharded) == digest(store.url) == digest(single, layers=(2,)) == expected
    for mesh in ("data=1", "attn_dp=2,model=2"):
        assert moe_cluster.load(single, mesh=mesh).describe().layer(2).weights_digest == expected


def test_fused_and_separate_tensors_give_one_digest(tmp_path):
    model = write_tiny("qwen3_moe", tmp_path, **WIDE)
    separate = digest(tmp_path)
    assert any(".experts.0." in name for name in load_file(tmp_path / "model.safetensors"))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert digest(tmp_path) == separate


def test_transposed_stacks_and_separate_tensors_give_one_digest(tmp_path):
    write_tiny("llama4_text", tmp_path, **WIDE)
    stacked = digest(tmp_path, 1)

    def separate(name, tensor):
        block, _, kind = name.partition(".experts.")
        parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(kind)
        return parts and {
            f"{block}.experts.{index}.{part}.weight": values
            for index, matrix in enumerate(tensor)
            for part, values in zip(parts, matrix.T.chunk(len(parts)), strict=True)
        }

    edit_tensors(tmp_path, separate)
    assert digest(tmp_path, 1) == stacked


@pytest.mark.parametrize("model_type", ["qwen2_moe", "gpt_oss", "granitemoe", "deepseek_v3", "mxfp4", "fp8"])
def test_a_small_change_to_any_one_expert_of_any_tensor_shows(model_type, tmp_path):
    few = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_only_layers": [], "num_experts_per_tok": 2}
    write_tiny({"mxfp4": "gpt_oss", "fp8": "qwen3_moe"}.get(model_type, model_type), tmp_path, **WIDE, **few)
    if model_type == "mxfp4":
        randomise_as_mxfp4(tmp_path)
    if model_type == "fp8":
        quantise_fp8_blocks(tmp_path, 32, lambda name: ".experts." in name)
    tensors, seen = load_file(tmp_path / "model.safetensors"), {digest(tmp_path, 0)}
    names = [name for name in tensors if re.search(r"\.(mlp|block_sparse_moe)\.(?!experts\.[1-6])", name)]
    assert len(names) >= 3
    for name in names:
        tensor = tensors[name].clone()
        part = (tensor[5] if tensor.ndim > 2 else tensor).view(-1).view(torch.uint8)[:: tensor.itemsize]
        share = 0.02 if len(part) > 4096 else 1
        part ^= (torch.rand(len(part)) < share).byte()  # the last bit of some values
        save_file(tensors | {name: tensor}, tmp_path / "model.safetensors")
        changed = digest(tmp_path, 0)
        assert changed not in seen, name
        seen.add(changed)


def test_it_names_the_values_as_served_and_the_checkpoint_digest_those_stored(single):
    options = ({}, {"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "fp8"})
    infos = [open_model(single, ModelOptions(**option)).layer_info(2) for option in options]
    assert len({info.weights_digest for info in infos}) == 4
    assert len({info.checkpoint_digest for info in infos}) == 1

    edit_tensors(single, lambda name, tensor: {name: tensor.bfloat16()} if ".experts." in name else None)
    assert open_model(single).layer_info(2) == infos[1]


def test_random_weights_have_digests_too(single):
    found = [digest(single, layer, load_format="dummy", quantize=to) for layer in (0, 2) for to in (None, "int8")]
    assert len({*found, digest(single)}) == 5 and found[2] == digest(single, load_format="dummy")


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"layers": (2,)}, r"it has layers \[2\], not \[0, 2\]"),
        ({}, {"quantize": "int8"}, "in layer 0, experts.formats.gate is int8, not float32"),
        ({"num_experts_per_tok": 2}, {}, "in layer 0, routing.top_k is 2, not 3"),
    ],
)
def test_other_shapes_are_refused_by_the_first_difference(single, sharded, config, options, message):
    open_model(single).require_same_shapes(open_model(sharded))
    edit_config(sharded, **config)
    with pytest.raises(moe_cluster.CheckpointError, match=f"sharded cannot replace .*single: {message}"):
        open_model(single).require_same_shapes(open_model(sharded, ModelOptions(**options)))
