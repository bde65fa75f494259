"""What a transformers engine does itself, to wait less: kept layers, its shared expert, and speculation."""

import subprocess

import peft
import pytest
import torch
import transformers

import moe_cluster
from moe_cluster import CheckpointError, ConfigError
from moe_cluster.integrations import transformers as integration
from moe_cluster.integrations.transformers import from_pretrained, moe_blocks, overlap_shared_experts
from tests.checkpoints import edit_tensors, quantise_fp8_blocks, randomise_as_mxfp4, tiny_model, write_tiny
from tests.reference import row_error
from tests.service import COMMAND

IDS = torch.randint(3, 96, (2, 7), generator=torch.Generator().manual_seed(0))


def load(folder, **options):
    return moe_cluster.load(folder, mesh="data=1", **options)


@torch.no_grad()
def error(model, stock):
    return row_error(model(IDS).logits, stock(IDS).logits)


def held_layers(model):
    return [layer for layer, (_, block) in moe_blocks(model).items() if list(block.experts.parameters())]


@pytest.mark.parametrize(
    ("family", "kept", "served"),
    [("granitemoe", [0, 2], [1]), ("deepseek_v3", [1], None), ("llama4_text", [3], None), ("gpt_oss", [0], [1, 2])],
)
def test_kept_layers_are_computed_here_and_need_not_be_served(tmp_path, family, kept, served):
    stock = write_tiny(family, tmp_path)
    model = from_pretrained(tmp_path, load(tmp_path, layers=served), keep_layers=kept)
    assert held_layers(model) == kept
    assert error(model, stock) < 1e-3


@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
def test_kept_experts_may_be_quantised(tmp_path, format):
    write_tiny("gpt_oss" if format == "mxfp4" else "olmoe", tmp_path)
    if format == "mxfp4":
        randomise_as_mxfp4(tmp_path)
    else:
        quantise_fp8_blocks(tmp_path, 32, lambda name: ".experts." in name)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).float()
    model = from_pretrained(tmp_path, load(tmp_path, dtype="float32"), keep_layers=[1], dtype=torch.float32).float()
    assert held_layers(model) == [1]
    assert error(model, stock) < 1e-3


@pytest.mark.parametrize(
    ("kept", "cause"),
    [([1], r"layers \[1\] cannot be kept: .* are \[0, 2\]"), ([0, 2], "every MoE layer"), ("0-1", "layers' numbers")],
)
def test_layers_that_cannot_be_kept_are_named(base, experts, kept, cause):
    with pytest.raises(ConfigError, match=cause):
        from_pretrained(base, experts, keep_layers=kept)


def test_an_export_holds_only_the_experts_that_are_asked_for(base, experts, tmp_path):
    subprocess.run([*COMMAND, "export", base, tmp_path / "lean", "--without-experts", "--keep-layers", "2"], check=True)
    stock = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert error(from_pretrained(tmp_path / "lean", experts, keep_layers=[2]), stock) < 1e-3
    with pytest.raises(CheckpointError, match=r"lacks model\.layers\.0\.mlp\.experts.*--keep-layers"):
        from_pretrained(tmp_path / "lean", experts, keep_layers=[0])


@pytest.mark.parametrize(("served", "changed", "is_stale"), [(None, 0, True), (None, 2, False), ([2], 2, True)])
def test_an_update_that_may_have_changed_kept_experts_stops_the_engine(base, copy, served, changed, is_stale):
    experts = load(base, layers=served)
    model = from_pretrained(base, experts, keep_layers=[0])
    model(IDS)

    def prune(name, tensor):
        if name.endswith(f"layers.{changed}.mlp.experts.3.up_proj.weight"):
            return {name: tensor.index_fill(0, torch.tensor([0]), 0)}

    edit_tensors(copy, prune)
    experts.update(copy)
    if is_stale:
        with pytest.raises(ConfigError, match=r"keeps the experts of layers \[0\].*from_pretrained again"):
            model(IDS)
        model = from_pretrained(copy, experts, keep_layers=[0])
    assert error(model, transformers.AutoModelForCausalLM.from_pretrained(copy)) < 1e-3


def test_kept_experts_must_be_and_stay_the_services(base, copy, experts):
    edit_tensors(copy, lambda name, tensor: {name: 1.1 * tensor} if "layers.0.mlp.experts." in name else None)
    with pytest.raises(ConfigError, match="holds other experts"):
        from_pretrained(copy, experts, keep_layers=[0])
    model = from_pretrained(base, experts, keep_layers=[0])
    model(IDS)
    moe_blocks(model)[0][1].experts.down_proj.data.mul_(2)
    with pytest.raises(ConfigError, match="keeps the experts"):
        model(IDS)


@pytest.mark.parametrize("target", ["experts", "attention"])
def test_an_adapter_is_refused_only_if_it_changes_kept_experts(base, tmp_path, target):
    where = {"target_modules": ["q_proj"]}
    if target == "experts":
        where = {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}
    stock = transformers.AutoModelForCausalLM.from_pretrained(base)
    tuned = peft.get_peft_model(stock, peft.LoraConfig(r=2, init_lora_weights=False, **where))
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    experts = load(base, adapter=adapter)
    if target == "attention":
        assert error(from_pretrained(base, experts, adapter=adapter, keep_layers=[0]), tuned) < 1e-3
        return
    for given in adapter, None:
        with pytest.raises(ConfigError, match=r"layers \[0\], and cannot apply the adapter"):
            from_pretrained(base, experts, adapter=given, keep_layers=[0])(IDS)


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3", "granitemoeshared", "llama4_text"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_the_shared_expert_runs_once_and_during_the_wait(tmp_path, monkeypatch, family, mode):
    stock, events, call = write_tiny(family, tmp_path), [], integration.routed_experts

    def recorded(*arguments):
        events.append("sent")
        y = call(*arguments)
        events.append("answered")
        return y

    model = from_pretrained(tmp_path, load(tmp_path))
    overlap_shared_experts(model)
    monkeypatch.setattr(integration, "routed_experts", recorded)
    for name, module in model.named_modules():
        if name.endswith(("shared_expert.down_proj", "shared_experts.down_proj", "shared_mlp.output_linear")):
            module.register_forward_hook(lambda *_: events.append("shared"))
    with mode():
        assert row_error(model(IDS).logits.detach(), stock(IDS).logits.detach()) < 1e-3
    assert events == ["sent", "shared", "answered"] * len(moe_blocks(model))


@pytest.mark.parametrize("drafter", ["n-grams", "a dense model", "an MoE model"])
def test_speculation_gives_the_same_tokens_in_fewer_trips(tmp_path, monkeypatch, drafter):
    stock, calls, call = write_tiny("mixtral", tmp_path, eos_token_id=None), [], integration.routed_experts
    model = from_pretrained(tmp_path, load(tmp_path))
    monkeypatch.setattr(integration, "routed_experts", lambda *arguments: calls.append(1) or call(*arguments))
    options = {
        "n-grams": {"prompt_lookup_num_tokens": 4},
        "a dense model": {"assistant_model": tiny_model("llama", eos_token_id=None)},
        "an MoE model": {"assistant_model": stock},
    }[drafter]
    prompt = stock.generate(IDS[:1], max_new_tokens=40)
    assert torch.equal(model.generate(prompt, max_new_tokens=30, **options), stock.generate(prompt, max_new_tokens=30))
    assert len(calls) < 3 * 30 or drafter == "a dense model"  # Its random guesses are all wrong.
