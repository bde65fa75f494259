"""`moe-cluster export`."""

import json
import re
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file

import moe_cluster
from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.checkpoint.export import DIGESTS
from moe_cluster.checkpoint.quantize import TARGETS
from moe_cluster.cli import export as command
from moe_cluster.cli.main import parse
from moe_cluster.integrations.transformers import from_pretrained
from tests import census
from tests.checkpoints import edit_tensors, tiny_model, write_tiny, write_tokenizer
from tests.reference import row_error
from tests.service import wait_until

SIZES = {"hidden_size": 128, "intermediate_size": 128}
# Experts one by one, with a shared one; in a stack; and in a transposed stack with biases.
FAMILIES = {"deepseek_v3": SIZES | {"moe_intermediate_size": 128}, "granitemoe": SIZES, "gpt_oss": SIZES}


def export(*arguments):
    command.run(parse(["export", *map(str, arguments)]))


def tensors_of(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def pairs():
    for (number, family), (turn, format) in ((a, b) for a in enumerate(FAMILIES) for b in enumerate(TARGETS)):
        yield pytest.param(
            family, format, marks=[] if turn % 3 == (number + 1) % 3 else [pytest.mark.slow, pytest.mark.exhaustive]
        )


@pytest.mark.parametrize(("family", "format"), [*pairs()])
def test_a_quantised_export_gives_the_answers_of_quantising_while_serving(family, format, tmp_path):
    write_tiny(family, source := tmp_path / "source", **FAMILIES[family])
    edit_tensors(source, lambda name, tensor: {name: 5 * tensor} if "experts.2.up_proj" in name else None)
    export(source, out := tmp_path / "out", "--quantize", format)

    once, each_time = moe_cluster.load(out, mesh="data=1"), moe_cluster.load(source, quantize=format, mesh="data=1")

    x = np.random.default_rng(0).normal(size=(9, 128)).astype(np.float32)
    np.testing.assert_array_equal(once.forward(1, x), each_time.forward(1, x))
    if format != "nvfp4":  # Its file has one second scale for a matrix, and not for each row.
        assert once.describe().layer(1).weights_digest == each_time.describe().layer(1).weights_digest
    stored, model = tensors_of(out), open_model(out)
    config = QuantizationConfig.model_validate(json.loads((out / "config.json").read_text())["quantization_config"])
    (scheme,) = config.config_groups.values()
    modules = {name.rpartition(".")[0] for name in stored}
    targeted = {module for module in modules if any(re.match(target[3:], module) for target in scheme.targets)}
    assert targeted == {name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")}
    second = {name: float(tensor) for name, tensor in stored.items() if name.endswith("global_scale")}
    assert all(scale == second[name.replace("gate_proj", "up_proj")] for name, scale in second.items())
    module, expert = f"{model.finder.blocks[1]}experts.2.down_proj.", model.reader(1).expert(2, slice(0, 128))
    own = {name.removeprefix(module): tensor for name, tensor in stored.items() if name.startswith(module)}
    theirs = BaseCompressor.get_value_from_registry(config.format).decompress(own, scheme)["weight"]
    np.testing.assert_allclose(theirs.float(), expert.down.decode(), rtol=2**-7)  # It rounds to bfloat16.


@pytest.mark.parametrize("family", FAMILIES)
def test_an_engine_loads_an_export_without_experts(family, tmp_path):
    tiny_model(family).save_pretrained(source := tmp_path / "source", max_shard_size="300KB")
    write_tokenizer(source)
    (out := tmp_path / "out").mkdir()
    export(source, out, "--without-experts")

    before, after = tensors_of(source), tensors_of(out)
    assert set(before) - set(after) == {name for name in before if re.search(r"\.experts\.|put_linear", name)}
    assert all(torch.equal(tensor, before[name]) for name, tensor in after.items())
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    experts, ids = moe_cluster.load(source, mesh="data=1"), torch.arange(9)[None]
    assert torch.equal(from_pretrained(out, experts)(ids).logits, from_pretrained(source, experts)(ids).logits)


def test_an_export_without_experts_knows_which_belong_to_it(tmp_path):
    write_tiny("qwen3_moe", source := tmp_path / "source")
    export(source, out := tmp_path / "out", "--without-experts")
    with pytest.raises(moe_cluster.CheckpointError, match=r"lacks the tensor .*experts"):
        open_model(out)
    edit_tensors(source, lambda name, tensor: {name: 2 * tensor} if "experts.3.up" in name else None)
    tuned = moe_cluster.load(source, mesh="data=1")
    with pytest.raises(moe_cluster.ConfigError, match="other experts"):
        from_pretrained(out, tuned)
    (out / DIGESTS).write_text('{"version": 2, "layers": {}}')
    with pytest.raises(moe_cluster.CheckpointError, match="expected version 1"):
        from_pretrained(out, tuned)


def test_quantising_holds_a_few_experts_and_never_a_layer(tmp_path):
    write_tiny("qwen3_moe", source := tmp_path / "source", num_experts=256, moe_intermediate_size=256)
    layer = 256 * 3 * 256 * 64 * 4
    tracemalloc.start()
    export(source, tmp_path / "out", "--quantize", "int8")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert open_model(tmp_path / "out", ModelOptions((0,))).first_spec.experts.formats.up == TARGETS["int8"]
    assert peak < layer / 4


def test_a_refused_or_failed_export_leaves_nothing(tmp_path):
    write_tiny("qwen3_moe", source := tmp_path / "source")
    write_tiny("qwen3_moe", damaged := tmp_path / "damaged")
    export(source, small := tmp_path / "small", "--quantize", "int8")
    out, held = tmp_path / "out", sorted(source.iterdir())
    edit_tensors(damaged, lambda name, tensor: {name: tensor / 0} if "0.mlp.experts.3.up" in name else None)
    for cause, arguments in {
        "give either": (source, out),
        "either --without": (source, out, "--without-experts", "--quantize", "int8"),
        "is not empty": (source, source, "--without-experts"),
        "cannot write": (source, source / "config.json", "--without-experts"),
        "upload it": (source, "gs://bucket/out", "--without-experts"),
        "whole groups of 128": (source, out, "--quantize", "fp8"),
        "never re-quantised": (small, out, "--quantize", "int8"),
        "holds a NaN": (damaged, out, "--quantize", "int8"),
    }.items():
        with pytest.raises(moe_cluster.Error, match=cause):
            export(*arguments)
    assert (set(Path(tmp_path).iterdir()), sorted(source.iterdir())) == ({source, small, damaged}, held)


@pytest.mark.parametrize("how", ["--quantize=nvfp4", "--quantize=int8", "--without-experts"])
def test_stock_transformers_raises_and_never_makes_experts_up(how, tmp_path):
    write_tiny("granitemoe", source := tmp_path / "source", **SIZES)
    export(source, out := tmp_path / "out", how)
    with pytest.raises(ValueError, match="an export of moe-cluster; load it with its from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(out)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2_moe", "hy_v3"])
def test_an_engine_reads_a_quantised_shared_expert_rightly_or_raises(family, tmp_path):
    census.build(family).save_pretrained(source := tmp_path / "source")
    export(source, out := tmp_path / "out", "--quantize=int8")
    experts, ids = moe_cluster.load(out, mesh="data=1"), torch.arange(9)[None]
    right = from_pretrained(source, experts)(ids).logits[0].detach()
    if family == "hy_v3":  # transformers renames its shared expert.
        with pytest.raises(moe_cluster.Error, match="weight_scale"):
            from_pretrained(out, experts)
    else:
        assert row_error(from_pretrained(out, experts)(ids).logits[0].detach().numpy(), right.numpy()) < 0.05


def test_transformers_keeps_no_nvfp4_experts(tmp_path):
    write_tiny("qwen3_moe", source := tmp_path / "source", **SIZES, moe_intermediate_size=128)
    export(source, out := tmp_path / "out", "--quantize", "nvfp4")
    experts = moe_cluster.load(out, mesh="data=1")
    assert from_pretrained(out, experts)(torch.arange(9)[None]).logits.isfinite().all()
    with pytest.raises(moe_cluster.ConfigError, match="layer 0 cannot be kept"):
        from_pretrained(out, experts, keep_layers=[0])


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_an_export_has_all_that_a_tokenizer_or_a_processor_loads(scheme, single, tmp_path):
    write_tokenizer(single)
    tokenizer = transformers.AutoTokenizer.from_pretrained(single)
    tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    for folder in (single, single / "decoder_tokenizer", single / "checkpoint-500"):
        tokenizer.save_pretrained(folder)
    (single / "audio_tokenizer").mkdir()
    kept, left = ["audio_tokenizer/model.safetensors", "tokenizer.bin"], ["optimizer.pt", "pytorch_model.bin"]
    for name in (*kept, *left):
        (single / name).write_text(name)

    export(f"{scheme}{single}", out := tmp_path / "out", "--without-experts")

    for folder in (out, out / "decoder_tokenizer"):
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tokenizer.chat_template
    assert [name for name in (*kept, *left, "checkpoint-500") if (out / name).exists()] == kept


WRITE_FOREVER = """
import sys, time, pathlib
from moe_cluster.checkpoint.drafts import new_folder
with new_folder(pathlib.Path(sys.argv[1])) as draft:
    (draft / "part").write_text("weights")
    print(flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize("exists", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.exhaustive])])
def test_a_killed_export_leaves_nothing(exists, single, tmp_path):
    (out := tmp_path / "parent" / "out [1]").parent.mkdir()
    if exists:
        out.mkdir()

    def start():
        writer = subprocess.Popen([sys.executable, "-c", WRITE_FOREVER, out], stdout=subprocess.PIPE)
        assert writer.stdout.readline() and len(drafts()) == 1
        return writer

    def drafts():
        return list(out.parent.rglob(".*"))

    for how in (signal.SIGTERM, signal.SIGKILL):
        with start() as writer:
            writer.send_signal(how)
        wait_until(lambda: not drafts(), 10)
    with start() as writer:  # as when its container is ended
        for process in (*psutil.Process(writer.pid).children(), writer):
            process.kill()
    assert drafts()
    export(single, out, "--without-experts")
    assert not drafts()
