"""An engine runs only on its own model. Each case gives the right logits, or raises with a remedy that works."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import moe_cluster
from moe_cluster import ConfigError, WeightsChangedError
from moe_cluster.checkpoint import open_model
from moe_cluster.integrations.transformers import from_pretrained
from tests.adapters import STACKS, train
from tests.checkpoints import edit_config, edit_tensors, quantise_fp8_blocks, tiny_model, write_tiny
from tests.integrations.test_fine_tunes import error, load, with_peft
from tests.integrations.test_transformers import IDS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
ADAPTERS = {
    "attention": {"target_modules": ["v_proj"]},
    "attention and experts": {"target_modules": ["v_proj"], "target_parameters": STACKS},
    "shared experts": {"target_parameters": ["shared_expert.up_proj.weight"]},
    "everything": {"target_modules": "all-linear"},
}


def lora(folder, kind="attention and experts", seed=0):
    """Returns the model with it merged."""
    return train(tiny_model("qwen2_moe"), folder, seed, **ADAPTERS[kind])


def next_step(folder, trained=lambda name: "mlp.gate." not in name):
    """A fine-tune whose routers are frozen."""
    model = tiny_model("qwen2_moe")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight += 0.05 * torch.randn_like(weight) * trained(name)
    model.save_pretrained(folder)
    return model


def own_half(model):
    return {name: tensor for name, tensor in model.state_dict().items() if ".experts." not in name}


def refused(model, match):
    with pytest.raises(ConfigError, match=match):
        model(IDS)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_the_engine_needs_the_services_adapter_and_no_other(base, tmp_path, kind):
    merged, _ = lora(tmp_path / "one", kind), lora(tmp_path / "other", kind, seed=1)
    served = load(base, adapter=tmp_path / "one")
    for adapter in (None, tmp_path / "other"):
        with pytest.raises(ConfigError, match="adapter"):
            from_pretrained(base, served, adapter=adapter)(IDS)
    assert error(from_pretrained(base, served, adapter=tmp_path / "one"), merged) < 1e-3


def test_a_lora_of_the_routed_experts_needs_none_in_the_engine_and_allows_no_other(base, tmp_path):
    merged = train(tiny_model("qwen2_moe"), tmp_path / "routed", target_parameters=STACKS)
    lora(tmp_path / "attention", "attention")
    model = from_pretrained(base, load(base, adapter=tmp_path / "routed"))
    assert error(model, merged) < 1e-3
    refused(with_peft(model, tmp_path / "attention"), "the engine has 'default' on, which cannot be identified")


def test_each_of_pefts_switches_is_refused_until_it_is_undone(base, tmp_path):
    merged, _ = lora(tmp_path / "one"), lora(tmp_path / "other", "attention", seed=1)
    model = from_pretrained(base, load(base, adapter=tmp_path / "one"), adapter=tmp_path / "one")
    for switch, undo in (
        (model.disable_adapters, model.enable_adapters),
        (lambda: model.load_adapter(tmp_path / "other", "other"), lambda: model.set_adapter("default")),
        (lambda: model.set_adapter("other"), lambda: model.set_adapter("default")),
        (lambda: model.set_adapter(["default", "other"]), lambda: model.set_adapter("default")),
        (lambda: model.delete_adapter("default"), lambda: model.load_adapter(tmp_path / "one")),
    ):
        assert error(model, merged) < 1e-3
        switch()
        refused(model, "the service has merged the adapter .* give the engine that one")
        undo()
    assert error(model, merged) < 1e-3


def test_an_adapter_that_is_trained_further_in_the_engine_alone_is_refused(base, tmp_path):
    lora(tmp_path)
    model = from_pretrained(base, load(base, adapter=tmp_path), adapter=tmp_path)
    model(IDS)
    model.load_state_dict({name: 2 * t for name, t in model.state_dict().items() if "lora_B" in name}, strict=False)
    refused(model, "has changed its own copy")


def test_an_adapter_of_the_engine_alone_can_be_switched_freely(base, experts, tmp_path):
    merged, model = lora(tmp_path, "attention"), from_pretrained(base, experts, adapter=tmp_path)
    assert error(model, merged) < 1e-3
    model.disable_adapters()
    assert error(model, tiny_model("qwen2_moe")) < 1e-3


def test_an_engine_that_keeps_its_adapter_when_the_service_drops_it_is_refused(base, tmp_path):
    lora(tmp_path)
    model = from_pretrained(base, served := load(base, adapter=tmp_path), adapter=tmp_path)
    served.update(base)
    refused(model, "where the service has no adapter")
    model.disable_adapters()
    assert error(model, tiny_model("qwen2_moe")) < 1e-3


def write_in_place(model, tensors):
    for name, weight in model.named_parameters():
        weight.data.copy_(tensors[name])


@pytest.mark.parametrize("first", ["the service", "the engine"])
@pytest.mark.parametrize("give", [lambda model, tensors: model.load_state_dict(tensors), write_in_place])
def test_an_engine_runs_only_when_both_halves_are_of_one_step(base, tmp_path, first, give):
    stock, served = next_step(tmp_path), load(base)
    model = from_pretrained(base, served)
    model(IDS)
    steps = [lambda: served.update(tmp_path), lambda: give(model, own_half(stock))]
    one, other = steps if first == "the service" else steps[::-1]
    one()
    refused(model, "the engine's weights are not those of .* both need one checkpoint")
    other()
    assert error(model, stock) < 1e-3


@pytest.mark.parametrize("first", ["the service", "the engine"])
@pytest.mark.parametrize("trained", ["embed_tokens", "layers.4.self_attn", "layers.0.mlp", "e_score_correction_bias"])
def test_a_step_that_trains_little_besides_the_experts_is_seen_too(tmp_path, trained, first):
    stock = write_tiny("deepseek_v3", tmp_path / "base", num_hidden_layers=12)
    model = from_pretrained(tmp_path / "base", served := load(tmp_path / "base"))
    model(IDS)
    for name, tensor in stock.state_dict().items():
        tensor += 0.05 * torch.randn_like(tensor) * (trained in name or ".experts." in name)
    stock.save_pretrained(tmp_path / "next")
    if first == "the service":
        served.update(tmp_path / "next")
    for name, tensor in model.state_dict().items() if first == "the engine" else ():
        tensor.copy_(stock.state_dict()[name])
    refused(model, "both need one checkpoint")


def test_experts_on_the_engines_own_disk_are_compared_to_the_last_value(tmp_path):
    write_tiny("qwen2_moe", tmp_path, moe_intermediate_size=256)
    served, sample = load(tmp_path), open_model(tmp_path).layer_info(2).checkpoint_digest
    pruned = "model.layers.2.mlp.experts.0.up_proj.weight"
    edit_tensors(tmp_path, lambda name, t: {name: t.index_fill(0, torch.tensor(7), 0)} if name == pruned else None)
    assert open_model(tmp_path).layer_info(2).checkpoint_digest == sample
    with pytest.raises(ConfigError, match=r"holds other experts .* in layer 2"):
        from_pretrained(tmp_path, served)


def test_a_step_that_trains_the_experts_alone_needs_nothing_of_the_engine(base, tmp_path):
    stock, served = next_step(tmp_path, lambda name: ".experts." in name), load(base)
    model = from_pretrained(base, served)
    served.update(tmp_path)
    assert error(model, stock) < 1e-3


def test_a_refused_state_dict_changes_nothing(base, experts, tmp_path):
    model = from_pretrained(base, experts)
    for owner, stock in ((model, next_step(tmp_path)), (model.model, next_step(tmp_path).model)):
        with pytest.raises(ConfigError, match="leave its routed experts out"):
            owner.load_state_dict(stock.state_dict(), strict=False)
    torch.testing.assert_close(model.state_dict(), own_half(tiny_model("qwen2_moe")), rtol=0, atol=0)


def test_the_head_may_be_trained_and_the_model_cast(base, experts):
    model = from_pretrained(base, experts)
    model(IDS)
    model.lm_head.weight.data *= 2
    assert model.bfloat16()(IDS).logits.isfinite().all()


@pytest.mark.parametrize("other", ["unrelated", "frozen routers"])
def test_a_float16_checkpoint_is_compared_too(copy, experts, tmp_path, other):
    edit_tensors(copy, lambda name, tensor: {name: tensor.half()})
    assert from_pretrained(copy, experts, dtype=torch.float16)(IDS).logits.isfinite().all()
    assert from_pretrained(copy, load(copy), dtype=torch.float16)(IDS).logits.isfinite().all()
    next_step(tmp_path / "other", lambda name: other == "unrelated" or "mlp.gate." not in name)
    with pytest.raises(ConfigError, match="the service holds another model"):
        from_pretrained(copy, load(tmp_path / "other"), dtype=torch.float16)


def test_a_checkpoint_without_experts_is_compared_by_its_other_tensors(experts, tmp_path):
    next_step(tmp_path)
    edit_tensors(tmp_path, lambda name, tensor: {} if ".experts." in name else None)
    with pytest.raises(ConfigError, match=r"holds another model .* they differ in the tensor"):
        from_pretrained(tmp_path, experts)


def test_a_quantised_copy_is_compared_by_its_routers_and_that_is_said(base, copy, tmp_path, caplog):
    quantise_fp8_blocks(copy, 32, lambda name: ".experts." in name)
    served = load(copy)
    assert from_pretrained(base, served)(IDS).logits.isfinite().all()
    assert "only their routers could be compared" in caplog.text
    next_step(tmp_path / "other", lambda name: True)
    with pytest.raises(ConfigError, match="router_fingerprint"):
        from_pretrained(tmp_path / "other", served)


def test_a_service_with_another_activation_is_refused(base, copy):
    edit_config(copy, hidden_act="gelu")
    with pytest.raises(ConfigError, match="activation is silu here and gelu there"):
        from_pretrained(base, load(copy))
    with pytest.raises(ConfigError, match="activation is gelu here and silu there"):
        from_pretrained(base, load(base), config=transformers.AutoConfig.from_pretrained(copy))

    service = Restartable(load(base))
    (model := from_pretrained(base, service))(IDS)
    service.experts = load(copy)
    refused(model, "activation is silu here and gelu there")


class Restartable:
    def __init__(self, experts):
        self.experts = experts

    def __getattr__(self, name):
        return getattr(self.experts, name)


def test_so_is_one_with_another_limit(tmp_path):
    write_tiny("gpt_oss", tmp_path)
    served = load(tmp_path)
    edit_config(tmp_path, swiglu_limit=0.5)
    with pytest.raises(ConfigError, match=r"limit 0\.5 here"):
        from_pretrained(tmp_path, served)


def test_random_weights_must_be_asked_for(base):
    served = load(base, load_format="dummy")
    with pytest.raises(ConfigError, match=r"random weights.*check_weights=False"):
        from_pretrained(base, served)
    assert from_pretrained(base, served, check_weights=False)(IDS).logits.isfinite().all()


def test_save_pretrained_is_refused_and_its_remedy_gives_a_whole_checkpoint(base, experts, tmp_path):
    model = from_pretrained(base, experts)
    model.lm_head.weight.data *= 2
    for owner in (model, model.model):
        with pytest.raises(ConfigError, match=r"load_state_dict\(model.state_dict\(\), strict=False\)"):
            owner.save_pretrained(tmp_path)
    assert list(tmp_path.iterdir()) == []
    (stock := type(model).from_pretrained(base)).load_state_dict(model.state_dict(), strict=False)
    stock.save_pretrained(tmp_path)
    assert error(model, type(model).from_pretrained(tmp_path)) < 1e-3


@pytest.mark.slow
def test_pinning_a_client_again_does_not_pair_an_engine_with_other_experts(base, tmp_path):
    stock = next_step(tmp_path)
    with moe_cluster.serve(base, port=0, max_batch_tokens=16, dashboard=False) as service:
        client = moe_cluster.Client(service.address)
        models = from_pretrained(base, client), from_pretrained(base, service.address)
        for model in models:
            model(IDS)
        client.update(tmp_path)
        for model in models:
            with pytest.raises(WeightsChangedError, match="An engine needs its own half"):
                model(IDS)
        client.pin()
        refused(models[0], "both need one checkpoint")
        for model in models:
            model.load_state_dict(own_half(stock))
            assert error(model, stock) < 1e-3


@pytest.mark.slow
def test_the_manuals_rl_loop(base):
    example = Path(__file__).parents[2] / "examples" / "rl_loop.py"
    lines = subprocess.check_output([sys.executable, example, base], text=True).splitlines()
    digests, errors = zip(*(line.split()[3::3] for line in lines), strict=True)
    assert len({*digests}) == 3 and max(map(float, errors)) < 1e-3
