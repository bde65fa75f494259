"""The whole of granite in bfloat16, through transformers and vLLM: stock, and with our experts.

`python -m benchmarks.model`. Each way is a process of its own, and they take turns.

What the service adds to a decoded token is Python in caches that the weights have emptied, and threads that wake on
shared cores. Polling for the reply, pinning the engine's thread, skipping its check for NaN and keeping threads awake
gain next to nothing.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.service.rig import service
from benchmarks.timing import GRANITE, print_table, prose

PROMPT_TOKENS, SHORT_PROMPT, NEW_TOKENS = 512, 4, 24
_VLLM = Path(".venv-vllm")
_VLLM_SETTINGS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or it keeps a core back, of two
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
}

Generate = Callable[[list[int], int], list[int]]


def through_transformers(experts: str) -> Generate:
    import moe_cluster

    if experts:
        from moe_cluster.integrations.transformers import from_pretrained

        model = from_pretrained(GRANITE, moe_cluster.load(GRANITE) if experts == "local" else experts)
    else:
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE)
    import torch

    def generate(prompt: list[int], count: int) -> list[int]:
        ids = model.generate(torch.tensor([prompt]), min_new_tokens=count, max_new_tokens=count, do_sample=False)
        return list(ids[0, len(prompt) :].tolist())

    return generate


def through_vllm(experts: str) -> Generate:
    os.environ.update(_VLLM_SETTINGS, MOE_CLUSTER_ADDRESS=experts, OMP_NUM_THREADS=str(len(os.sched_getaffinity(0))))
    from vllm import LLM, SamplingParams

    llm = LLM(GRANITE, max_model_len=1024, enforce_eager=True, enable_prefix_caching=False)

    def generate(prompt: list[int], count: int) -> list[int]:
        sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        return list(llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)[0].outputs[0].token_ids)

    return generate


def be_engine(engine: str, experts: str) -> None:
    """For each prompt on standard input, prints its first token, and tokens a second in decode and in prefill."""
    out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the engines print too
    generate = (through_vllm if engine == "vLLM" else through_transformers)(experts)

    def timed(prompt: list[int], count: int) -> tuple[float, list[int]]:
        started = time.perf_counter()
        tokens = generate(prompt, count)
        return time.perf_counter() - started, tokens

    for prompt in map(json.loads, sys.stdin):
        prefill, first = timed(prompt, 1)
        decode = timed(prompt[:SHORT_PROMPT], 1 + NEW_TOKENS)[0] - timed(prompt[:SHORT_PROMPT], 1)[0]
        print(json.dumps([first[0], NEW_TOKENS / decode, len(prompt) / prefill]), file=out, flush=True)


def compare(engine: str, address: str, rounds: int) -> list[list[str]]:
    from transformers import AutoTokenizer

    prompt = prose(AutoTokenizer.from_pretrained(GRANITE), PROMPT_TOKENS)
    python = str(_VLLM / "bin/python") if engine == "vLLM" else sys.executable
    ways = {"stock": "", "our experts in process": "local", "through the service": address}
    results: dict[str, list[Any]] = {way: [] for way in ways}
    with ExitStack() as stack:
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [python, "-m", "benchmarks.model", "--be", engine]
        processes: Any = {
            way: stack.enter_context(subprocess.Popen([*command, at], **pipes)) for way, at in ways.items()
        }
        for _ in range(1 + rounds):
            for way, process in processes.items():
                print(json.dumps(prompt), file=process.stdin, flush=True)
                results[way].append(json.loads(process.stdout.readline()))
    if len({first for runs in results.values() for first, _, _ in runs}) > 1:
        raise SystemExit(f"the ways through {engine} continue the prompt differently")
    rates = {way: [statistics.median(run[n] for run in runs[1:]) for n in (1, 2)] for way, runs in results.items()}
    return [
        [
            f"{engine}, {way}",
            *(f"{rate:.1f} ({rate / stock:.2f}x)" for rate, stock in zip(own, rates["stock"], strict=True)),
        ]
        for way, own in rates.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.model", description=__doc__)
    known = ["transformers", *["vLLM"] * (_VLLM / ".kernels-ready").exists()]
    parser.add_argument("--engines", nargs="+", choices=known, default=known)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--be", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.be:
        return be_engine(*options.be)
    with service(GRANITE, max_batch_tokens=PROMPT_TOKENS) as address:
        rows = [row for engine in options.engines for row in compare(engine, address, options.rounds)]
    print_table(["Tokens a second", "Decode", f"Prefill of {PROMPT_TOKENS}"], rows)


if __name__ == "__main__":
    main()
