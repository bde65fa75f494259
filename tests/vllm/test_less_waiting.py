"""What the engine computes itself: kept layers, prediction layers and draft models, and its shared expert."""

import shutil

import pytest
import torch
from vllm.model_executor import model_loader
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from moe_cluster import CheckpointError, ConfigError
from moe_cluster.client.link import DirectLink
from moe_cluster.integrations.vllm import KEEP_LAYERS
from tests.accelerator import OnAccelerator
from tests.checkpoints import add_prediction_layer, block_output, edit_tensors, moe_blocks
from tests.reference import row_error
from tests.vllm.engine import blocks, call, loaded, tokens

X = tokens(5)


@pytest.fixture(autouse=True)
def without_vllms_kernel(monkeypatch):
    """Its weights then stay as they were loaded."""
    monkeypatch.setattr(UnquantizedFusedMoEMethod, "process_weights_after_loading", lambda *_: None)


def experts_in(model):
    return {name.split(".")[2]: weight for name, weight in model.named_parameters() if name.endswith("w13_weight")}


@pytest.mark.parametrize("where", ["server", "local"])
def test_a_kept_layer_gets_vllms_own_weights(tiny, deepseek, monkeypatch, where):
    monkeypatch.setenv(KEEP_LAYERS, "1")
    folder, oracle = tiny("deepseek_v3")
    with loaded(folder, deepseek.address if where == "server" else where) as (config, model):
        assert list(experts_in(model)) == ["1"]
        assert torch.equal(experts_in(model)["1"], moe_blocks(oracle)[1].experts.gate_up_proj)
        assert row_error(call(blocks(model)[2], X, config), block_output(moe_blocks(oracle)[2], X)) < 1e-4


@pytest.mark.parametrize(
    ("layers", "cause"),
    [("0-1", r"layers \[0\] cannot be kept"), ("1-2", "every MoE layer is kept"), ("one", f"{KEEP_LAYERS}: expected")],
)
def test_layers_that_cannot_be_kept_are_named(tiny, deepseek, monkeypatch, layers, cause):
    monkeypatch.setenv(KEEP_LAYERS, layers)
    with pytest.raises(ConfigError, match=cause), loaded(tiny("deepseek_v3")[0], deepseek.address):
        pass


def test_kept_experts_must_be_the_services(tiny, deepseek, monkeypatch, tmp_path):
    monkeypatch.setenv(KEEP_LAYERS, "1")
    folder = shutil.copytree(tiny("deepseek_v3")[0], tmp_path / "model")
    edit_tensors(folder, lambda name, tensor: {name: 1.1 * tensor} if "1.mlp.experts." in name else None)
    with pytest.raises(ConfigError, match="holds other experts"), loaded(folder, deepseek.address):
        pass
    edit_tensors(folder, lambda name, _: {} if ".experts." in name else None)
    with pytest.raises((CheckpointError, ValueError), match="experts"), loaded(folder, deepseek.address):
        pass


def draft_of(config):
    draft = config.speculative_config.draft_model_config
    return model_loader.get_model(vllm_config=config, model_config=draft)


def test_prediction_layers_keep_their_experts(tiny, deepseek, tmp_path):
    folder = shutil.copytree(tiny("deepseek_v3")[0], tmp_path / "model")
    add_prediction_layer(folder)
    speculation = {"method": "mtp", "num_speculative_tokens": 1}
    with loaded(folder, deepseek.address, speculative_config=speculation) as (config, model):
        assert not experts_in(model)
        (kept,) = experts_in(draft_of(config)).values()
    assert torch.equal(kept, 2 * moe_blocks(tiny("deepseek_v3")[1])[2].experts.gate_up_proj)


def test_the_shared_expert_runs_while_the_rows_are_away(tiny, deepseek, monkeypatch):
    events = []
    for name in "request", "receive":
        stock = getattr(DirectLink, name)
        monkeypatch.setattr(DirectLink, name, lambda *a, name=name, stock=stock: events.append(name) or stock(*a))
    with loaded(tiny("deepseek_v3")[0], deepseek.address) as (config, model):
        blocks(model)[1].shared_experts.register_forward_hook(lambda *_: events.append("shared"))
        call(blocks(model)[1], X, config)  # It connects.
        events.clear()
        call(blocks(model)[1], X, config)
    assert events[:3] == ["request", "shared", "receive"] and events.count("shared") == 1


def test_a_layer_waits_for_the_accelerator_once(tiny, deepseek):
    with loaded(tiny("deepseek_v3")[0], deepseek.address) as (_, model):
        method = blocks(model)[1].experts.routed_experts.quant_method
        given = torch.tensor(X), torch.rand(5, 3), torch.randint(8, (5, 3), dtype=torch.int32)
        with OnAccelerator.counting() as waits:
            y = method.apply(None, *map(OnAccelerator, given))
        assert len(waits) == 1
        assert torch.equal(y.values, method.apply(None, *given))
