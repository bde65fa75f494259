"""What the plugin refuses before the first token, and that it does nothing unless asked."""

import shutil

import pytest
import torch
import vllm
from safetensors.torch import save_file
from vllm.config import LoRAConfig
from vllm.model_executor import model_loader
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.models import deepseek_v2, gpt_oss

from moe_cluster import ConfigError, UnavailableError
from tests.checkpoints import edit_tensors
from tests.service import Service
from tests.vllm.engine import blocks, configure, loaded, plugin, ranks


def refusal(folder, address, **arguments):
    with pytest.raises(ConfigError) as caught, loaded(folder, address, **arguments):
        pass
    return str(caught.value)


@pytest.mark.parametrize("address", [None, ""])
def test_without_an_address_vllm_is_untouched(address):
    stock = RoutedExperts._get_quant_method, dict(model_loader._LOAD_FORMAT_TO_MODEL_LOADER)
    with plugin(address):
        assert stock == (RoutedExperts._get_quant_method, model_loader._LOAD_FORMAT_TO_MODEL_LOADER)


@pytest.mark.parametrize("address", ["localhost", "http://localhost:50051", "50051"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ConfigError, match="MOE_CLUSTER_ADDRESS must be HOST:PORT or local"), plugin(address):
        pass


def test_another_release_of_vllm_is_refused(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.33.0")
    with pytest.raises(ConfigError, match=r"works with vLLM 0\.32, and this is 0\.33\.0"), plugin("local"):
        pass


def test_a_server_that_is_down_is_named(tiny, closed_address):
    with pytest.raises(UnavailableError, match=closed_address), loaded(tiny("mixtral")[0], closed_address):
        pass


def test_another_models_shapes_are_named(tiny, deepseek):
    assert "width is 48 here and 32 there" in refusal(
        tiny("deepseek_v3", moe_intermediate_size=48)[0], deepseek.address
    )


def test_another_models_weights_are_noticed(tiny, deepseek):
    assert "router_fingerprint" in refusal(tiny("deepseek_v3", seed=1)[0], deepseek.address)


def test_a_fine_tune_of_one_expert_is_noticed(tiny, deepseek, tmp_path):
    folder = shutil.copytree(tiny("deepseek_v3")[0], tmp_path / "model")
    edit_tensors(folder, lambda name, tensor: {name: 1.1 * tensor} if "2.mlp.experts.5.up" in name else None)
    assert "holds other experts" in refusal(folder, deepseek.address)


def test_a_float16_fine_tune_with_frozen_routers_is_noticed(tiny, deepseek, tmp_path):
    folder = shutil.copytree(tiny("deepseek_v3")[0], tmp_path / "model")
    edit_tensors(folder, lambda name, tensor: None if "mlp.gate." in name else {name: (1.1 * tensor).half()})
    assert "holds another model" in refusal(folder, deepseek.address)


def test_random_weights_and_an_adapter_of_the_engines_half_are_refused(tiny, tmp_path):
    folder, _ = tiny("deepseek_v3")
    name = "base_model.model.model.layers.1.self_attn.o_proj"
    tensors = {f"{name}.lora_A.weight": torch.ones(2, 4), f"{name}.lora_B.weight": torch.ones(64, 2)}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')
    with Service(folder, "--load-format", "dummy", "--dtype", "float32") as service:
        assert "give vLLM --load-format dummy too" in refusal(folder, service.address)
        with loaded(folder, service.address, load_format="dummy") as (_, model):
            assert model
        service.client.update(folder, adapter=tmp_path)
        assert "vLLM cannot apply the rest" in refusal(folder, service.address)


def test_a_layer_that_the_server_lacks_is_named(tiny, deepseek):
    assert "needs layer 3" in refusal(tiny("deepseek_v3", num_hidden_layers=4)[0], deepseek.address)


def test_a_dense_model_is_refused(tiny):
    assert "has no MoE layer" in refusal(tiny("llama")[0], "local")


def test_a_subclass_that_keeps_its_own_kernel_is_named(tiny, monkeypatch):
    monkeypatch.setattr(gpt_oss.GptOssRoutedExperts, "_get_quant_method", RoutedExperts._get_quant_method)
    assert "layers.0.mlp.experts (GptOssRoutedExperts) escaped" in refusal(tiny("gpt_oss")[0], "local")


@pytest.mark.parametrize("where", ["server", "local"])
def test_a_block_that_does_not_use_vllms_moe_layer_is_named(where, tiny, deepseek, monkeypatch):
    build = deepseek_v2.DeepseekV2DecoderLayer.__init__

    def with_a_block_of_its_own(layer, *arguments, **keywords):
        build(layer, *arguments, **keywords)
        if layer.layer_idx == 2:
            layer.mlp = torch.nn.Identity()

    monkeypatch.setattr(deepseek_v2.DeepseekV2DecoderLayer, "__init__", with_a_block_of_its_own)
    message = refusal(tiny("deepseek_v3")[0], deepseek.address if where == "server" else "local")
    assert "escaped" in message and ("layer 2," if where == "server" else "model.layers.2.mlp.experts") in message


@pytest.mark.parametrize(
    ("part", "changes", "cause"),
    [
        ("", {"lora_config": LoRAConfig()}, "--enable-lora"),
        ("parallel_config", {"enable_eplb": True}, "--enable-eplb"),
        ("parallel_config", {"prefill_context_parallel_size": 2}, "--prefill-context-parallel-size"),
        ("parallel_config", {"all2all_backend": "deepep_low_latency"}, "--all2all-backend deepep_low_latency"),
        ("parallel_config", {"tensor_parallel_size": 2}, "each would hold every expert"),
        ("load_config", {"load_format": "tensorizer"}, "--load-format tensorizer"),
    ],
)
def test_settings_that_cannot_be_honoured_are_named(part, changes, cause, tiny):
    with plugin("local"):
        config = configure(tiny("mixtral")[0])
        vars(getattr(config, part, config)).update(changes)  # afterwards: vLLM's CPU platform refuses some itself
        with pytest.raises(ConfigError, match=cause):
            model_loader.get_model(vllm_config=config)


def test_reloading_weights_is_refused(tiny, deepseek):
    with loaded(tiny("deepseek_v3")[0], deepseek.address) as (config, model):
        loader = model_loader.get_model_loader(config.load_config)
        with pytest.raises(ConfigError, match="cannot reload"):
            loader.load_weights(model, config.model_config)


def test_the_checkpoint_needs_no_experts(tiny, deepseek, tmp_path):
    folder = shutil.copytree(tiny("deepseek_v3")[0], tmp_path / "model")
    edit_tensors(folder, lambda name, _: {} if ".experts." in name else None)
    with loaded(folder, deepseek.address) as (_, model):
        assert list(blocks(model)) == [1, 2]


def test_random_weights_are_taken(tiny):
    with loaded(tiny("mixtral")[0], "local", load_format="dummy") as (_, model):
        assert blocks(model)[0].experts.routed_experts.quant_method.experts.describe().layer(0).router_fingerprint == ""


def test_compiled_programs_are_not_shared_with_stock_vllm(tiny, deepseek):
    with plugin(deepseek.address):
        config = configure(tiny("deepseek_v3")[0])
        stock = config.compute_hash()
        with ranks(config):
            model_loader.get_model(vllm_config=config)
    assert config.compute_hash() != stock
