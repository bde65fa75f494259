"""A layer's digest follows every byte that is served and every setting that changes an answer, and nothing else."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import moe_cluster
from benchmarks.stores import MockStore
from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.checkpoint.digest import merge_hashes
from moe_cluster.planning.layout import shard_width
from moe_cluster.spec import Choices
from tests.checkpoints import digest_of, edit_config, edit_tensors, quantise_fp8_blocks, randomise_as_mxfp4, write_tiny

WIDE = {"hidden_size": 256, "moe_intermediate_size": 64, "intermediate_size": 64}


def digest(folder, layer=2, **options):
    return digest_of(open_model(folder, ModelOptions(**options)), layer)


def test_the_mesh_the_shards_and_the_store_make_no_difference(single, sharded):
    expected = digest(single)
    assert re.fullmatch("[0-9a-f]{16}", expected) and expected != digest(single, 0)
    with MockStore(sharded) as store:
        assert digest(sharded) == digest(store.url) == digest(single, layers=(2,)) == expected
    for mesh in ("data=1", "attn_dp=2,model=2", "model=3", "data=2,model=4"):
        assert moe_cluster.load(single, mesh=mesh).describe().layer(2).weights_digest == expected


@pytest.mark.parametrize("quantize", [None, "int8", "fp8", "mxfp4", "int4", "nvfp4"])
def test_any_cut_of_the_width_gives_one_digest(tmp_path, quantize):
    write_tiny("qwen2_moe", tmp_path, moe_intermediate_size=296, shared_expert_intermediate_size=200)
    model = open_model(tmp_path, ModelOptions(quantize=quantize))
    spec, whole = model.specs[2], model.read_hashes(2)
    for shards in (2, 3, 7):
        hosts = [model.reader(2) for _ in range(shards)]
        for number, host in enumerate(hosts):
            host.router()
            readers = [(spec.shared, host.shared), *((spec.experts, partial(host.expert, n)) for n in range(8))]
            for expert, read in readers:
                size = shard_width(expert, shards)
                if number * size < expert.width:
                    read(slice(number * size, min((number + 1) * size, expert.width)))
        np.testing.assert_array_equal(merge_hashes(2, [host.hashes for host in hosts]), whole)


def test_hosts_that_have_read_different_weights_are_refused(single):
    before = open_model(single).read_hashes(2)
    edit_tensors(single, lambda name, tensor: {name: 2 * tensor} if "2.mlp.experts.5.up" in name else None)
    with pytest.raises(moe_cluster.CheckpointError, match="the hosts have read different weights for layer 2"):
        merge_hashes(2, [before, open_model(single).read_hashes(2)])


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
def test_one_bit_of_any_tensor_shows(model_type, tmp_path):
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
        for place in (0, -1, *np.random.default_rng(0).integers(tensors[name].numel(), size=2)):
            tensor = tensors[name].clone()
            tensor.view(-1).view(torch.uint8)[:: tensor.itemsize][place] ^= 1
            save_file(tensors | {name: tensor}, tmp_path / "model.safetensors")
            assert digest(tmp_path, 0) not in seen, (name, place)


@pytest.mark.parametrize("setting", [{"hidden_act": "gelu"}, {"norm_topk_prob": True}, {"num_experts_per_tok": 2}])
def test_a_setting_of_the_model_that_changes_answers_shows(single, setting):
    edit_config(single, norm_topk_prob=False)
    before = digest(single)
    edit_config(single, **setting)
    assert digest(single) != before


def test_a_setting_of_the_hosts_shows_if_it_rounds_rows(single):
    model = open_model(single)
    hashes = {2: model.read_hashes(2)}

    def under(**choices):
        return model.as_read(hashes, Choices(**choices)).digest(2)

    assert len({under(), under(activations="int8"), under(fp8_dispatch=True)}) == 3
    assert under() == under(backend="gmm_tp", kernel="xla", deterministic=True)


def test_the_models_digest_covers_every_layer(single):
    before = moe_cluster.load(single, mesh="data=1").describe()
    edit_tensors(single, lambda name, tensor: {name: 2 * tensor} if "2.mlp.experts.5.up" in name else None)
    after = moe_cluster.load(single, mesh="data=1").describe()
    assert re.fullmatch("[0-9a-f]{16}", after.model_digest) and after.model_digest != before.model_digest
    assert after.layer(0) == before.layer(0)


def test_it_names_the_values_as_served_and_the_checkpoint_digest_those_stored(single):
    options = ({}, {"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "fp8"})
    digests = [digest(single, **option) for option in options]
    assert len(set(digests)) == 4
    assert len({open_model(single, ModelOptions(**option)).layer_info(2).checkpoint_digest for option in options}) == 1

    edit_tensors(single, lambda name, tensor: {name: tensor.bfloat16()} if ".experts." in name else None)
    assert digest(single) == digests[1]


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
