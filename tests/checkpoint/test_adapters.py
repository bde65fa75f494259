"""An adapter gives the weights that PEFT's own merge gives, or is refused."""

import pickle
import shutil

import numpy as np
import pytest
import torch

import moe_cluster
from benchmarks.stores import MockStore
from moe_cluster import CheckpointError
from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.service.checks import check
from tests.adapters import STACKS, edit_adapter, train, train_each_expert
from tests.checkpoints import block_output, moe_blocks, quantise_fp8_blocks, tiny_model, write_tiny
from tests.reference import row_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXPERTS = "base_model.model.model.layers.2.mlp.experts"
PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]
SHARED = [f"shared_expert.{name}.weight" for name in PROJECTIONS]


def adapted(folder, adapter, **options):
    return open_model(folder, ModelOptions(adapter=str(adapter), **options))


def arrays(model, width=slice(0, 32)):
    """Every array that a host would load."""
    for layer, spec in model.specs.items():
        reader = model.reader(layer)
        yield from (array for array in vars(reader.router()).values() if array is not None)
        experts = [reader.expert(index, width) for index in range(spec.num_experts)]
        for expert in experts + ([reader.shared(width)] if spec.shared else []):
            yield from (matrix.decode() for matrix in (expert.gate, expert.up, expert.down))


def assert_same(model, expected, tolerance=1e-6):
    for width in (slice(0, model.first_spec.experts.width), slice(8, 24)):
        width = slice(width.start, min(width.stop, (model.first_spec.shared or model.first_spec.experts).width))
        for ours, theirs in zip(arrays(model, width), arrays(expected, width), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=1e-6)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train(tiny_model("qwen3_moe"), folder := tmp_path_factory.mktemp("lora"), target_parameters=STACKS)
    return folder


@pytest.fixture
def lora(trained, tmp_path):
    """For both stacks of the `single` checkpoint."""
    return shutil.copytree(trained, tmp_path / "lora")


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen2_moe", {"target_modules": "all-linear"}),  # with the router, the shared expert and its gate
        ("qwen2_moe", {"target_parameters": [*STACKS, *SHARED], "alpha_pattern": {r"up_proj\.weight": 11}}),
        (
            "qwen3_moe",
            {"target_parameters": STACKS, "use_rslora": True, "rank_pattern": {"2.mlp.experts.down_proj": 3}},
        ),
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
        ("granitemoe", {"target_parameters": [*STACKS, "router.weight"]}),
        ("deepseek_v3", {"target_parameters": STACKS[1:], "modules_to_save": ["mlp.gate"]}),
        ("gpt_oss", {"target_parameters": [*STACKS, "router.weight"]}),
        ("llama4_text", {"target_parameters": STACKS, "target_modules": ["up_proj"]}),
    ],
)
def test_on_fused_parameters(model_type, settings, tmp_path):
    model = write_tiny(model_type, tmp_path / "hub")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    train(model, tmp_path / "lora", **settings).save_pretrained(tmp_path / "merged")
    merged = open_model(tmp_path / "merged")
    assert all(merged.digest(layer) != open_model(tmp_path / "hub").digest(layer) for layer in merged.specs)
    for layout in ("hub", "fused"):
        assert_same(adapted(tmp_path / layout, tmp_path / "lora"), merged)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen2_moe", {"target_modules": [*PROJECTIONS, "gate", "shared_expert_gate", "q_proj"]}),
        (
            "mixtral",
            {"target_modules": ["w3", "experts.5.w2"], "rank_pattern": {"3.w3": 1}, "alpha_pattern": {"w2": 9}},
        ),
    ],
)
def test_on_each_expert(model_type, settings, tmp_path):
    write_tiny(model_type, tmp_path / "hub").save_pretrained(tmp_path / "fused", save_original_format=False)
    train_each_expert(tmp_path / "hub", tmp_path / "lora", tmp_path / "merged", **settings)
    for layout in ("hub", "fused"):
        assert_same(adapted(tmp_path / layout, tmp_path / "lora"), open_model(tmp_path / "merged"))


def test_bfloat16_weights_are_rounded_as_peft_rounds_them(tmp_path):
    tiny_model("qwen3_moe").bfloat16().save_pretrained(tmp_path / "base")
    train_each_expert(tmp_path / "base", tmp_path / "lora", tmp_path / "merged", target_modules=PROJECTIONS)
    both = zip(
        arrays(adapted(tmp_path / "base", tmp_path / "lora")), arrays(open_model(tmp_path / "merged")), strict=True
    )
    assert np.mean([np.mean(ours != theirs) for ours, theirs in both]) < 1e-4


def test_stacks_that_an_older_peft_wrote_the_other_way_round(single, lora):
    """PEFT 0.18 took every stack for `[experts, inputs, outputs]`."""
    expected = adapted(single, shutil.copytree(lora, lora.with_name("kept")))

    def flip(tensors):
        for name in [name for name in tensors if "lora_A" in name]:
            a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
            tensors[name] = b.unflatten(1, (-1, 8)).permute(2, 1, 0).flatten(0, 1)
            tensors[other] = a.unflatten(0, (8, -1)).permute(2, 1, 0).flatten(1, 2)
        return tensors

    edit_adapter(lora, flip)
    assert_same(adapted(single, lora), expected)


def test_answers_on_a_mixed_mesh(tmp_path):
    merged = train(write_tiny("qwen2_moe", tmp_path), tmp_path / "lora", target_modules="all-linear")
    x = np.random.default_rng(0).normal(size=(13, 64)).astype(np.float32)
    with moe_cluster.load(tmp_path, [2], adapter=tmp_path / "lora", mesh="attn_dp=2,model=2") as experts:
        assert row_error(experts.forward(2, x), block_output(moe_blocks(merged)[2], x)) < 1e-4


def test_serve_takes_it_and_quantises_afterwards(single, lora):
    config = moe_cluster.ServiceConfig(str(single), adapter=lora, quantize="int8", port=0, cache_dir=single / "cache")
    served = pickle.loads(pickle.dumps(check(config).gang.model))
    for ours, exact in zip(arrays(served), arrays(adapted(single, lora)), strict=True):
        assert np.abs(ours - exact).max() <= np.abs(exact).max() / 253


def test_digests_and_sources_follow_the_adapter(single, lora):
    base, first = open_model(single), adapted(single, lora)
    base.require_same_shapes(first)
    with MockStore(lora) as store:
        assert adapted(single, store.url).layer_infos() == first.layer_infos()
    assert first.same_source(adapted(single, lora), 2) and not first.same_source(base, 2)
    assert first.layer_info(2).checkpoint_digest.startswith(base.layer_info(2).checkpoint_digest + ":")

    digests, first_named = {base.digest(2), first.digest(2)}, first.layer_info(2).checkpoint_digest
    edit_adapter(lora, lora_alpha=6)
    scaled = adapted(single, lora)
    digests.add(scaled.digest(2))
    named = scaled.layer_info(2).checkpoint_digest
    assert not first.same_source(scaled, 2)

    edit_adapter(lora, lambda tensors: {name: tensor for name, tensor in tensors.items() if "layers.2" in name})
    partial = adapted(single, lora)
    assert partial.same_source(base, 0) and partial.layer_info(0) == base.layer_info(0)

    def tune_one_expert(tensors):
        tensors[f"{EXPERTS}.lora_B.weight"][:, 5] += 0.01
        return tensors

    edit_adapter(lora, tune_one_expert)
    assert len({*digests, adapted(single, lora).digest(2)}) == 4
    assert adapted(single, lora).layer_info(2).checkpoint_digest != named != first_named


def test_an_adapter_that_changes_after_opening_is_refused(single, lora):
    model = adapted(single, lora)
    reader, host = model.reader(2), pickle.loads(pickle.dumps(model))
    reader.expert(0, slice(0, 32))
    edit_adapter(lora, lambda tensors: {name: 2 * tensor for name, tensor in tensors.items()})
    for later in (reader, host.reader(2)):
        with pytest.raises(CheckpointError, match=r"adapter_model\.safetensors: it has changed since"):
            later.expert(1, slice(0, 32))


def test_one_beside_the_weights_must_be_named_unless_it_is_all_the_engines(single, lora):
    base = open_model(single).digest(2)
    shutil.copytree(lora, single, dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match="a PEFT adapter lies beside the weights; name its folder with --adapter"):
        open_model(single)
    assert adapted(single, single).digest(2) == adapted(single, lora).digest(2) != base
    train(tiny_model("qwen3_moe"), single, target_modules=["q_proj"])
    assert open_model(single).digest(2) == base


def adding(name, *shape):
    return lambda tensors: tensors | {name: torch.zeros(shape)}


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


def renaming(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("edit", "settings", "cause"),
    [
        (dict, {"peft_type": "IA3"}, 'peft_type is "IA3"'),
        (dict, {"use_dora": True}, "use_dora is true"),
        (dict, {"init_lora_weights": "pissa"}, 'init_lora_weights is "pissa"'),
        (dict, {"a_later_variant": {"on": 1}}, "a_later_variant is"),
        (dict, {"lora_alpha": "high"}, "lora_alpha is .*; set it to a finite number"),
        (dict, {"rank_pattern": {"(": 2}}, "rank_pattern must map regular expressions"),
        (dict, {"r": 4}, r"has shape \[16, \d+\], but the model and adapter_config.json imply \[32, "),
        (without(f"{EXPERTS}.lora_B"), {}, "not one of two matrices"),
        (without("experts.lora_"), {}, "could be either way round"),  # Its gate_up_proj is square.
        (adding(f"{EXPERTS}.0.up_proj.lora_magnitude_vector", 32), {}, "nothing that moe-cluster can apply"),
        (adding(f"{EXPERTS}.down_proj", 8, 64, 32), {}, "nothing that moe-cluster can apply"),
        (renaming("2.mlp.experts.lora", "2.mlp.experts.8.up_proj.lora"), {}, "no matrix of this model's experts"),
        (renaming("2.mlp.", "2.moe."), {}, "nothing that moe-cluster can apply"),
        (adding("model.layers.2.moe.gate.weight", 8, 64), {}, "nothing that moe-cluster can apply"),
        (renaming("layers.2", "layers.7"), {}, "for experts that this model lacks"),
        (renaming("layers.2", "h.2"), {}, "for experts that this model lacks"),
        (lambda tensors: {name: tensor / 0 for name, tensor in tensors.items()}, {}, "puts a NaN or an infinity"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_what_cannot_be_applied_exactly_is_refused(single, lora, edit, settings, cause):
    edit_adapter(lora, edit, **settings)
    with pytest.raises(CheckpointError, match=f"lora/adapter_.*{cause}"):
        adapted(single, lora).layer_infos()


def test_quantised_or_random_experts_and_missing_files_are_refused(single, lora):
    with pytest.raises(moe_cluster.ConfigError, match="random weights"):
        adapted(single, lora, load_format="dummy")
    quantise_fp8_blocks(single, 32, lambda name: ".experts." in name)
    with pytest.raises(CheckpointError, match="which is quantised; serve the float checkpoint"):
        adapted(single, lora)
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        (lora / name).unlink()
        with pytest.raises(CheckpointError, match=f"{name}: no such file"):
            adapted(single, lora)
