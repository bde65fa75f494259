"""An engine answers with the fine-tune that it was given, or says why it cannot."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

import moe_cluster
from moe_cluster import ConfigError, GradientError
from moe_cluster.errors import WeightsChangedError
from moe_cluster.integrations.transformers import from_pretrained
from tests.adapters import STACKS, train, train_each_expert
from tests.checkpoints import edit_tensors, quantise_fp8_blocks, tiny_model
from tests.integrations.test_transformers import IDS
from tests.reference import row_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
REMEDY = "moe-cluster serve --adapter FOLDER"


def load(folder, **options):
    return moe_cluster.load(folder, mesh="data=1", **options)


def with_peft(model, folder):
    return peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")  # It would pick torchax's, if imported.


@torch.no_grad()
def error(model, expected):
    return row_error(model(IDS).logits, expected(IDS).logits)


def test_a_fine_tune_of_one_expert_is_refused_by_the_base_models_service(copy, experts):
    edit_tensors(copy, lambda name, tensor: {name: 1.1 * tensor} if "2.mlp.experts.5.up" in name else None)
    with pytest.raises(ConfigError, match=r"holds other experts .* in layer 2, .*`moe-cluster update`"):
        from_pretrained(copy, experts)


@pytest.mark.parametrize("change", ["no experts", "bfloat16", "fp8", "attention"])
def test_a_checkpoint_that_shows_no_difference_is_accepted(copy, base, change):
    if change == "fp8":
        quantise_fp8_blocks(copy, 32, lambda name: ".experts." in name)
    else:
        edits = {
            "no experts": lambda name, tensor: {} if ".experts." in name else None,
            "bfloat16": lambda name, tensor: {name: tensor.bfloat16()},
            "attention": lambda name, tensor: {name: 1.1 * tensor} if "q_proj" in name else None,
        }
        edit_tensors(copy, edits[change])
    assert from_pretrained(copy, load(base, quantize="int8"))(IDS).logits.isfinite().all()


@pytest.mark.parametrize("layout", ["everything", "stacks alone", "each expert", "beside the weights"])
def test_an_adapter_on_both_sides_gives_pefts_logits(layout, copy, tmp_path):
    lora = copy if layout == "beside the weights" else tmp_path / "lora"
    if layout == "each expert":
        train_each_expert(
            copy, lora, tmp_path / "merged", target_modules=["gate_proj", "up_proj", "down_proj", "v_proj"]
        )
        merged = type(tiny_model("qwen2_moe")).from_pretrained(tmp_path / "merged")
    else:
        settings = {"target_parameters": STACKS} if layout == "stacks alone" else {"target_modules": "all-linear"}
        merged = train(tiny_model("qwen2_moe"), lora, **settings)
    model = from_pretrained(copy, load(copy, adapter=lora), adapter=None if lora == copy else lora)
    assert error(model, merged) < 1e-3 < error(tiny_model("qwen2_moe"), merged)


def test_an_adapter_that_leaves_the_experts_alone_needs_nothing_of_the_service(base, experts, tmp_path):
    merged = train(tiny_model("qwen2_moe"), tmp_path, target_modules=["v_proj", "gate", "shared_expert_gate"])
    (model := from_pretrained(base, experts)).load_adapter(tmp_path)
    assert error(model, merged) < 1e-3
    assert error(with_peft(from_pretrained(base, experts), tmp_path), merged) < 1e-3


@pytest.mark.parametrize("layout", ["stacks", "each expert"])
def test_an_adapter_that_the_service_lacks_is_refused_on_every_way_in(layout, base, copy, experts, tmp_path):
    lora = tmp_path / "lora"
    if layout == "stacks":
        train(tiny_model("qwen2_moe"), lora, target_modules=["v_proj"], target_parameters=STACKS)
    else:
        train_each_expert(base, lora, tmp_path / "merged", target_modules=["v_proj", "down_proj"])
    tensors, config = load_file(lora / "adapter_model.safetensors"), peft.PeftConfig.from_pretrained(lora)
    pickled = shutil.copytree(lora, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tensors, pickled / "adapter_model.bin")
    for way in (
        lambda: from_pretrained(base, experts, adapter=lora),
        lambda: from_pretrained(shutil.copytree(lora, copy, dirs_exist_ok=True), experts),
        lambda: from_pretrained(base, experts).load_adapter(lora),
        lambda: from_pretrained(base, experts).load_adapter(pickled),
        lambda: from_pretrained(base, experts).load_adapter(peft_config=config, adapter_state_dict=tensors),
        lambda: with_peft(from_pretrained(base, experts), lora),
    ):
        with pytest.raises(ConfigError, match=REMEDY):
            way()


def test_another_adapter_on_the_service_is_refused(base, tmp_path):
    for seed in (0, 1):
        train(tiny_model("qwen2_moe"), tmp_path / str(seed), seed, target_modules="all-linear")
    served = load(base, adapter=tmp_path / "0")
    with pytest.raises(ConfigError, match="where the service has another adapter"):
        from_pretrained(base, served, adapter=tmp_path / "1")
    with pytest.raises(ConfigError, match="it has merged an adapter, which the engine's routers need too"):
        from_pretrained(base, served)


def test_a_state_dict_with_experts_is_refused(base, experts):
    model = from_pretrained(base, experts)
    model.load_state_dict(model.state_dict())
    with pytest.raises(ConfigError, match="cannot be changed from this process"):
        model.load_state_dict(tiny_model("qwen2_moe").state_dict(), strict=False)


@pytest.mark.parametrize("trained", ["layers.0.self_attn", "layers.2.mlp.gate."])
def test_a_gradient_through_the_experts_is_refused(base, experts, trained):
    model = from_pretrained(base, experts)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    loss = model(IDS, labels=IDS).loss
    with pytest.raises(GradientError, match="computes no gradient"):
        loss.backward()


def test_a_gradient_that_need_not_pass_the_experts_is_right(base, experts):
    both = from_pretrained(base, experts), tiny_model("qwen2_moe")
    ours, stock = (torch.autograd.grad(model(IDS, labels=IDS).loss, model.lm_head.weight)[0] for model in both)
    torch.testing.assert_close(ours, stock)


@pytest.mark.slow
def test_an_engine_on_a_pool_follows_an_adapter_only_when_it_is_told_to(base, tmp_path):
    merged = train(tiny_model("qwen2_moe"), tmp_path, target_modules="all-linear")
    small = {"port": 0, "max_batch_tokens": 16, "dashboard": False}
    with moe_cluster.serve(base, layers=[0], **small) as first, moe_cluster.serve(base, layers=[2], **small) as second:
        addresses = [first.address, second.address]
        client = moe_cluster.Client(addresses)
        models = from_pretrained(base, addresses), from_pretrained(base, client)
        assert all(error(model, tiny_model("qwen2_moe")) < 1e-3 for model in models)

        moe_cluster.Client(addresses).update(base, adapter=tmp_path)
        for model in models:
            with pytest.raises(WeightsChangedError):
                model(IDS)
        client.pin()
        models[1].load_adapter(tmp_path)
        assert error(models[1], merged) < 1e-3
