import json
import shutil

import pytest
import torch
import transformers

import moe_cluster
from moe_cluster.integrations.transformers import from_pretrained
from tests.checkpoint.test_families import MAIN
from tests.checkpoints import (
    edit_config,
    edit_tensors,
    quantise_fp8_blocks,
    randomise_as_mxfp4,
    tiny_model,
    write_tiny,
    write_tokenizer,
)
from tests.reference import row_error
from tests.service import Service

IDS = torch.randint(3, 96, (2, 7), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def check(model, stock):
    assert not [name for name, _ in model.named_parameters() if ".experts." in name]
    assert row_error(model(IDS).logits, stock(IDS).logits) < 1e-3


def in_process(folder, **options):
    return from_pretrained(folder, moe_cluster.load(folder, mesh="data=1"), **options)


@pytest.mark.parametrize("model_type", MAIN)
def test_logits_with_experts_in_this_process(model_type, tmp_path):
    """The families with a shared expert or a routed scale show that each is applied exactly once."""
    stock = write_tiny(model_type, tmp_path)
    model, report = in_process(tmp_path, output_loading_info=True)
    assert type(model) is type(stock)
    assert not any(report.values()), report
    check(model, stock)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=() if name in ("gpt_oss", "llama4_text") else pytest.mark.exhaustive) for name in MAIN],
)
def test_logits_through_two_hosts(model_type, tmp_path):
    stock = write_tiny(model_type, tmp_path)
    with Service(tmp_path, "--hosts", 2, "--exchange", "all_to_all", "--max-batch-tokens", 1) as service:
        check(from_pretrained(tmp_path, service.address), stock)


def test_kimi_k2(tmp_path):
    stock = write_tiny("deepseek_v3", tmp_path)
    edit_config(tmp_path, model_type="kimi_k2", auto_map={"AutoConfig": "configuration.Config"})
    check(in_process(tmp_path), stock)


def test_llama4_from_a_checkpoint_with_a_vision_tower(tmp_path):
    stock = tiny_model("llama4_text")
    stock.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda name, tensor: {f"language_model.{name}": tensor})
    transformers.Llama4Config(text_config=stock.config.to_dict()).save_pretrained(tmp_path)
    check(in_process(tmp_path), stock)


@pytest.mark.parametrize("quantised", ["mxfp4", "fp8 experts", "fp8 throughout"])
def test_quantised_checkpoints(tmp_path, quantised):
    if quantised == "mxfp4":
        write_tiny("gpt_oss", tmp_path)
        randomise_as_mxfp4(tmp_path)
    else:
        write_tiny("qwen3_moe", tmp_path)
        quantise_fp8_blocks(tmp_path, 32, lambda name: quantised == "fp8 throughout" or ".experts." in name)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).float()
    check(in_process(tmp_path), stock)


@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json"])
def test_a_method_that_transformers_lacks_may_quantise_only_the_routed_experts(tmp_path, file):
    def write(folder, wanted):
        write_tiny("qwen3_moe", folder)
        quantise_fp8_blocks(folder, 32, wanted)
        stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).float()
        settings = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}
        edit_config(folder, quantization_config=settings if file == "config.json" else None)
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
        return stock

    stock = write(tmp_path / "experts", lambda name: ".experts." in name)
    check(in_process(tmp_path / "experts"), stock)
    write(tmp_path / "throughout", lambda name: True)
    with pytest.raises(moe_cluster.ConfigError, match=r"_proj.weight is quantised by modelopt, which transformers"):
        in_process(tmp_path / "throughout")


def test_generate_batches_streaming_and_pipeline(tmp_path):
    stock = write_tiny("qwen2_moe", tmp_path)
    tokenizer = write_tokenizer(tmp_path)
    model, batch = in_process(tmp_path), tokenizer(["w5 w6 w7", "w9"], padding=True, return_tensors="pt")
    expected = stock.generate(**batch, max_new_tokens=5)
    answer = tokenizer.decode(expected[0, 3:])

    assert torch.equal(model.generate(**batch, max_new_tokens=5), expected)
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    model.generate(batch["input_ids"][:1], max_new_tokens=5, streamer=streamer)
    assert "".join(streamer) == answer
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    assert pipeline("w5 w6 w7", max_new_tokens=5, do_sample=False)[0]["generated_text"].endswith(answer)


def test_stock_models_are_untouched_afterwards(tmp_path):
    write_tiny("mixtral", tmp_path)
    in_process(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert stock.model.layers[0].mlp.experts.down_proj.shape == (8, 64, 96)


@pytest.mark.parametrize(
    ("changes", "layers", "cause"),
    [
        ({"seed": 1}, None, "router_fingerprint is .* here and .* there"),
        ({"intermediate_size": 32, "num_experts_per_tok": 2}, None, "width is 96 here and 32 there; top_k is 3 here"),
        ({}, [0, 1], r"needs layer 2, but the service has only layers \[0, 1\]"),
    ],
)
def test_another_model_on_the_server_is_named(tmp_path, changes, layers, cause):
    write_tiny("olmoe", tmp_path / "ours")
    write_tiny("olmoe", tmp_path / "theirs", **changes)
    with pytest.raises(moe_cluster.ConfigError, match=cause):
        from_pretrained(tmp_path / "ours", moe_cluster.load(tmp_path / "theirs", layers, mesh="data=1"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_same_model_is_recognised_in_another_dtype(tmp_path, dtype):
    write_tiny("deepseek_v3", tmp_path / "served")
    copy = shutil.copytree(tmp_path / "served", tmp_path / "copy")
    model = from_pretrained(copy, moe_cluster.load(tmp_path / "served", mesh="data=1"), dtype=dtype)
    assert model(IDS).logits.dtype == dtype
