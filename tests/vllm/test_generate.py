"""Granite through the whole of vLLM, by the snippets in docs/vllm.md. `make test-vllm-generate` runs these."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from benchmarks.stores import MockStore
from tests.checkpoints import GRANITE, add_prediction_layer
from tests.service import Service, wait_until
from tests.vllm.engine import pairs_computed
from tests.vllm.granite import ADDRESS_IN_DOCS, DOCS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
SETTINGS = {"HF_HUB_OFFLINE": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}


@pytest.fixture(scope="module")
def service():
    snapshot_download(GRANITE)
    with Service(GRANITE, "--max-batch-tokens", 64, env={"JAX_NUM_CPU_DEVICES": "1"}) as service:
        yield service


@pytest.fixture(scope="module")
def through_vllm(tmp_path_factory):
    snapshot_download(GRANITE)

    @cache
    def run(address):
        file = tmp_path_factory.mktemp("granite") / "result.npz"
        settings = SETTINGS | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "JAX_NUM_CPU_DEVICES": "1"}
        subprocess.run(
            [sys.executable, "-m", "tests.vllm.granite", address, file], env=os.environ | settings, check=True
        )
        result = dict(np.load(file))
        sizes = f"{result['parameters'] / 1e6:.0f}M parameters, {result['peak_bytes'] / 1e9:.2f} GB at its peak"
        print(f"\n{address or 'stock'}: {sizes}, {str(result['text'])!r}")
        return result

    return run


@cache
@torch.no_grad()
def through_transformers(ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    return model(torch.tensor([ids])).logits[0].float().numpy()


def distance(name, logits, others):
    """The mean over positions of a row's error, relative to its length."""
    errors = np.linalg.norm(logits - others, axis=-1) / np.linalg.norm(others, axis=-1)
    same = (logits.argmax(-1) == others.argmax(-1)).sum()
    print(f"{name}: mean {errors.mean():.4f}, worst {errors.max():.4f}, same top token at {same} of {len(errors)}")
    return errors.mean()


@pytest.mark.parametrize("where", ["server", "local"])
def test_logits_are_as_close_to_stock_vllms_as_those_are_to_transformers(where, through_vllm, request):
    stock = through_vllm("")
    ours = through_vllm(request.getfixturevalue("service").address if where == "server" else "local")
    theirs = through_transformers(tuple(stock["ids"].tolist()))
    assert "Paris" in str(ours["text"])
    assert ours["parameters"] < stock["parameters"] / 10
    bar = distance("stock vLLM against transformers", stock["logits"], theirs)
    assert distance(f"{where} against stock vLLM", ours["logits"], stock["logits"]) <= bar


def test_vllm_serve_answers_through_the_service(service):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    setting, *command = re.search(r"^MOE_CLUSTER_ADDRESS=.*", DOCS, re.MULTILINE)[0].split()
    name, address = setting.replace(ADDRESS_IN_DOCS, service.address).split("=")
    command += ["--host", "127.0.0.1", "--port", str(port), "--enforce-eager"]
    server = psutil.Popen(command, env=os.environ | SETTINGS | {name: address})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def healthy():
        assert server.poll() is None, "vLLM ended"
        with suppress(OSError):
            return direct.open(f"http://127.0.0.1:{port}/health", timeout=5).status == 200

    try:
        wait_until(healthy, 900)
        before = pairs_computed(service)
        body = json.dumps({"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}).encode()
        ask = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"}
        )
        reply = json.load(direct.open(ask, timeout=300))
    finally:
        family = [server, *server.children(recursive=True)] if server.poll() is None else []
        server.terminate()
        for process in psutil.wait_procs(family, timeout=60)[1]:
            process.kill()
    assert "Paris" in reply["choices"][0]["text"]
    # Every token but the last one generated passes through 24 layers, and 8 experts in each.
    assert pairs_computed(service) - before == (reply["usage"]["total_tokens"] - 1) * 24 * 8


def test_from_the_hub_vllm_downloads_no_experts_and_then_starts_offline(service, tmp_path):
    with MockStore(folder := Path(snapshot_download(GRANITE))) as hub:
        settings = SETTINGS | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-m", "tests.vllm.granite", service.address, file := tmp_path / "result.npz"]
        for offline in "01":
            subprocess.run(command, env=os.environ | settings | {"HF_HUB_OFFLINE": offline}, check=True)
            assert "Paris" in str(np.load(file)["text"])
    share = sum(hub.sent) / sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    print(f"vLLM downloaded {share:.1%} of the checkpoint")
    assert 0.05 < share < 0.15


SPECULATING = """
import json, sys
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    options = {"max_model_len": 128, "enforce_eager": True, "skip_tokenizer_init": True, "disable_log_stats": False}
    llm = LLM(sys.argv[1], dtype="float32", speculative_config=json.loads(sys.argv[2]), **options)
    greedy = SamplingParams(temperature=0, max_tokens=24)
    (result,) = llm.generate({"prompt_token_ids": json.loads(sys.argv[3])}, greedy)
    (drafts,) = (metric.value for metric in llm.get_metrics() if metric.name == "vllm:spec_decode_num_draft_tokens")
    print(json.dumps([result.outputs[0].token_ids, drafts]))
"""


@pytest.mark.parametrize("method", ["ngram", "draft_model", "mtp"])
def test_speculation_gives_transformers_tokens(tiny, tmp_path, method):
    """The draft model is an MoE model too. vLLM's CPU kernels are built for heads of 64."""
    sizes = {"head_dim": 64, "moe_intermediate_size": 64, "eos_token_id": None, "num_nextn_predict_layers": 1}
    folder, oracle = tiny("glm4_moe", **sizes)
    add_prediction_layer(folder := shutil.copytree(folder, tmp_path / "model"))
    speculation = {"method": method, "num_speculative_tokens": 2}
    speculation |= {
        "ngram": {"prompt_lookup_max": 2, "prompt_lookup_min": 1},
        "draft_model": {"model": str(tiny("qwen3_moe", head_dim=64, moe_intermediate_size=64)[0])},
        "mtp": {},
    }[method]
    prompt = oracle.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=40)
    with Service(folder) as experts:
        command = [sys.executable, "-c", SPECULATING, folder, json.dumps(speculation), json.dumps(prompt[0].tolist())]
        settings = SETTINGS | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "MOE_CLUSTER_ADDRESS": experts.address}
        printed = subprocess.check_output(command, env=os.environ | settings, text=True)
        assert pairs_computed(experts)
    tokens, drafts = json.loads(next(line for line in printed.splitlines() if line.startswith("[[")))
    assert tokens == oracle.generate(prompt, max_new_tokens=24)[0, -24:].tolist() and drafts
