"""An adapter gives the weights that PEFT's own merge gives, or is refused."""

import logging
import pickle
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import moe_cluster
from benchmarks.stores import MockStore
from moe_cluster import CheckpointError
from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.checkpoint.merging import _exact_product
from moe_cluster.service.checks import check
from tests.adapters import STACKS, edit_adapter, train, train_each_expert
from tests.checkpoints import block_output, digest_of, moe_blocks, quantise_fp8_blocks, tiny_model, write_tiny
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
    assert all(digest_of(merged, layer) != digest_of(open_model(tmp_path / "hub"), layer) for layer in merged.specs)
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


def test_digests_and_origins_follow_the_adapter(single, lora):
    base, first = open_model(single), adapted(single, lora)
    base.require_same_shapes(first)
    with MockStore(lora) as store:
        assert adapted(single, store.url).layer_infos() == first.layer_infos()
    assert (
        first.layer_info(2).checkpoint_digest == f"{base.layer_info(2).checkpoint_digest}:{first.origin.adapter_digest}"
    )
    assert first.origin.samples == base.origin.samples and not first.origin.engine_needs_adapter

    def tune_one_value(tensors):
        tensors[f"{EXPERTS}.lora_B.weight"][-1, -1] += 0.01
        return tensors

    seen = [(digest_of(model, 2), model.origin.adapter_digest) for model in (base, first)]
    for edit, settings in ((dict, {"lora_alpha": 6}), (tune_one_value, {})):
        edit_adapter(lora, edit, **settings)
        seen.append((digest_of(model := adapted(single, lora), 2), model.origin.adapter_digest))
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [4, 4]

    edit_adapter(lora, lambda tensors: {name: tensor for name, tensor in tensors.items() if "layers.2" in name})
    assert digest_of(adapted(single, lora), 0) == digest_of(base, 0)


UNSLOTH = {"auto_mapping": {"base_model_class": "Qwen3MoeForCausalLM", "unsloth_fixed": True}}


def detail(**layouts):
    parameters = {name: {"lora_B_layout": layout, "num_experts": 8} for name, layout in layouts.items()}
    return {"unsloth_fused_expert_lora": {"lora_A_layout": "grouped_by_expert", "parameters": parameters}}


def by_expert(only="", flat=True):
    """Repacks B from PEFT's [outputs, rank, experts]."""

    def repack(b):
        b = b.unflatten(1, (-1, 8)).transpose(1, 2)
        return b.flatten(1) if flat else b

    return lambda tensors: {name: repack(t) if f"{only}.lora_B" in name else t for name, t in tensors.items()}


@pytest.mark.parametrize(
    ("edit", "settings"),
    [
        (dict, {"lora_B_layout": "rank_major"} | detail(gate_up_proj="rank_major", down_proj="rank_major")),
        (dict, {"auto_mapping": UNSLOTH["auto_mapping"] | detail(gate_up_proj="rank_major", down_proj="rank_major")}),
        (dict, {"lora_B_layout": "rank_major", "unsloth_training_method": "lora", "unsloth_load_in_4bit": True}),
        (by_expert(), {"lora_B_layout": "grouped_by_expert"}),
        (by_expert(flat=False), {"lora_B_layout": "grouped_by_expert"}),
        (by_expert("experts"), detail(gate_up_proj="rank_major", down_proj="grouped_by_expert")),
    ],
)
def test_each_packing_that_unsloth_records(single, lora, trained, edit, settings):
    edit_adapter(lora, edit, **UNSLOTH | settings)
    assert_same(adapted(single, lora), adapted(single, trained), tolerance=0)


@pytest.mark.parametrize("settings", [{}, detail(gate_up_proj="mixed", down_proj="rank_major")])
def test_a_packing_that_unsloth_did_not_record_is_refused_with_the_line_to_add(single, lora, settings):
    edit_adapter(lora, by_expert(), **UNSLOTH | settings)
    with pytest.raises(CheckpointError, match=r'Unsloth saved this adapter.*add "lora_B_layout": "grouped_by_expert"'):
        adapted(single, lora)


@pytest.fixture
def small(tmp_path, lora):
    """A bfloat16 checkpoint, a LoRA of about 1e-4, and its true change to one matrix."""
    tiny_model("qwen3_moe").bfloat16().save_pretrained(base := tmp_path / "base")
    edit_adapter(lora, lambda tensors: {name: 0.05 * tensor for name, tensor in tensors.items()})
    a, b = (load_file(lora / "adapter_model.safetensors")[f"{EXPERTS}.lora_{x}.weight"].double() for x in "AB")
    return base, lora, 2.5 * (b[:, 3::8] @ a[6:8]).numpy()


def down(model):
    return model.reader(2).expert(3, slice(0, 32)).down.decode().astype(np.float64)


def test_a_small_adapter_is_exact_in_float32(small, caplog):
    base, lora, change = small
    with caplog.at_level(logging.INFO):
        merged = down(adapted(base, lora, dtype="float32"))
    np.testing.assert_allclose(merged, down(open_model(base)) + change, rtol=2**-23, atol=1e-10)
    assert "100% of the adapter's change to the experts survives" in caplog.text


def test_in_bfloat16_each_sum_is_the_nearest_and_the_log_says_how_much_survives(small, caplog):
    base, lora, change = small
    before, merged = down(open_model(base)), down(adapted(base, lora))
    nearest = torch.tensor(before + change).float().bfloat16().double().numpy()
    np.testing.assert_array_equal(merged, nearest)
    (said,) = re.findall(r"(\d+)% of the adapter's change .* --dtype float32", caplog.text)
    survived = ((merged - before) * change).sum() / (change * change).sum()
    assert survived < 0.8 and abs(int(said) / 100 - survived) < 0.15


def test_a_merge_gives_the_same_bits_in_any_order_of_its_sums():
    left, right = np.random.default_rng(0).normal(size=(2, 300, 64))
    order = np.random.default_rng(1).permutation(64)
    product = _exact_product(left, right.T)
    np.testing.assert_array_equal(_exact_product(left[:, order], right.T[order]), product)
    np.testing.assert_allclose(product, left @ right.T, atol=2e-5)


def test_an_adapter_that_changes_after_opening_is_refused(single, lora):
    model = adapted(single, lora)
    reader, host = model.reader(2), pickle.loads(pickle.dumps(model))
    reader.expert(0, slice(0, 32))
    edit_adapter(lora, lambda tensors: {name: 2 * tensor for name, tensor in tensors.items()})
    for later in (reader, host.reader(2)):
        with pytest.raises(CheckpointError, match=r"adapter_model\.safetensors: it has changed since"):
            later.expert(1, slice(0, 32))


def test_one_beside_the_weights_must_be_named_unless_it_is_all_the_engines(single, lora):
    base = digest_of(open_model(single), 2)
    shutil.copytree(lora, single, dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match="a PEFT adapter lies beside the weights; name its folder with --adapter"):
        open_model(single)
    assert digest_of(adapted(single, single), 2) == digest_of(adapted(single, lora), 2) != base
    train(tiny_model("qwen3_moe"), single, target_modules=["q_proj"])
    assert digest_of(open_model(single), 2) == base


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
        (dict, {"a_later_variant": {"on": 1}}, "--ignore-setting a_later_variant"),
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
        adapted(single, lora).read_hashes(2)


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
