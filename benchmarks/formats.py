"""Granite in each weight format, and with rows in FP8: perplexity, bytes and time. `python -m benchmarks.formats`"""

import functools
import itertools
import math
import statistics
import time
from dataclasses import replace
from typing import Any

import jax
import ml_dtypes
import numpy as np
import torch

import moe_cluster
from benchmarks.layer.limits import Gauge
from benchmarks.service.rig import service
from benchmarks.timing import GRANITE, medians, print_table, prose
from moe_cluster.checkpoint.readers import DummyReader
from moe_cluster.formats import NVFP4, WeightFormat
from moe_cluster.integrations.transformers import from_pretrained, load_tokenizer
from moe_cluster.layer import make_mesh, make_plan, shard_weights
from moe_cluster.runtime.runners import whole_step
from moe_cluster.spec import Choices, ExpertSpec, Formats, LayerSpec, MeshShape, Routing

FORMATS: dict[str, dict[str, Any]] = {"bfloat16": {}, "fp8": {"quantize": "fp8"}}
for _name in ("int8", "mxfp4", "nvfp4", "int4"):
    FORMATS |= {_name: {"quantize": _name}, f"{_name}, int8 activations": {"quantize": _name, "activations": "int8"}}
CHECKPOINT_FORMATS = {
    "bfloat16": WeightFormat(),
    "NVFP4": NVFP4,
    "MXFP8": WeightFormat("fp8", 32),
    "int8 in blocks of 128": WeightFormat("int8", 128),
    "int8 in groups of 32, with zero points": WeightFormat("int8", 32, zero_point=True),
    "int4 in groups of 32": WeightFormat("int4", 32, "bfloat16"),
    "int4 in groups of 32, with zero points": WeightFormat("int4", 32, "bfloat16", zero_point=True),
    "int4 in groups of 128, with zero points and activation order": WeightFormat("int4", 128, "float16", True, True),
}
WINDOW, LAYERS, CHOSEN = 512, 24, 8 / 32


@torch.inference_mode()
def perplexity(experts: moe_cluster.Experts) -> str:
    tokenizer, model = load_tokenizer(GRANITE), from_pretrained(GRANITE, experts, dtype=torch.float32)
    windows = torch.tensor(prose(tokenizer, 4 * WINDOW)).view(4, 1, WINDOW)
    return f"{math.exp(np.mean([float(model(ids, labels=ids).loss) for ids in windows])):.2f}"


def weight_formats() -> None:
    loaded = {name: moe_cluster.load(GRANITE, **options) for name, options in FORMATS.items()}
    xs, gauge = list(torch.randn(101, 1, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()), Gauge()

    def forward(experts: moe_cluster.Experts, number: int) -> None:
        experts.forward(number % LAYERS, xs[number % len(xs)])

    bandwidths: list[float] = []
    rivals = {name: functools.partial(forward, experts) for name, experts in loaded.items()}
    seconds = medians(rivals, 96, rounds=9, each_round=lambda: bandwidths.append(gauge.measure().bytes_per_second))
    rows, plain = [], loaded["bfloat16"].runtime.weights.bytes_per_device
    for name, experts in loaded.items():
        size = experts.runtime.weights.bytes_per_device
        share = size / LAYERS * CHOSEN / max(bandwidths) / seconds[name]
        speed = f"{1e3 * seconds[name]:.2f} ({seconds['bfloat16'] / seconds[name]:.2f}x)"
        rows.append([name, perplexity(experts), f"{size / 2**20:,.0f} ({size / plain:.3f})", speed, f"{share:.0%}"])
    print_table(["Format", "Perplexity", "Resident MiB", "One token, ms", "Of the bandwidth limit"], rows)


def checkpoint_formats() -> None:
    """One token on one thread, in processor time, for the forms that only checkpoints bring. Weights are random."""
    mesh, steps = make_mesh(MeshShape(), jax.devices()[:1]), {}
    for name, format in CHECKPOINT_FORMATS.items():
        experts = ExpertSpec(512, formats=Formats(format, format, replace(format, reordered=False)))
        spec = LayerSpec(1024, 32, Routing(8), experts)
        plan = make_plan(spec, mesh, Choices(cores=1))
        steps[name] = [whole_step(shard_weights(DummyReader(spec, layer), plan), plan) for layer in range(6)]
    xs = np.random.default_rng(0).standard_normal((48, 1, 1024)).astype(ml_dtypes.bfloat16)
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for name in [*steps] * 9:
        started = time.thread_time()
        for x, step in zip(xs, itertools.cycle(steps[name])):
            assert step and step.run("router", [x])
        seconds[name].append((time.thread_time() - started) / len(xs))
    usual = {name: statistics.median(times) for name, times in seconds.items()}
    rows = [[name, f"{1e3 * own:.2f} ({usual['bfloat16'] / own:.2f}x)"] for name, own in usual.items()]
    print_table(["Format", "One token on one thread, ms"], rows)


def fp8_rows() -> None:
    settings = {"devices_per_host": 2, "exchange": "all_to_all", "max_batch_tokens": WINDOW}
    cells = []
    for dispatch, wires in ((False, (False, True)), (True, (False,))):
        with service(GRANITE, fp8_dispatch=dispatch, **settings) as address:
            for in_fp8 in wires:
                with moe_cluster.Client(address, fp8=in_fp8) as client:
                    cells.append(perplexity(client))
    print_table(["Rows", "bfloat16", "FP8 on the wire", "FP8 in the dispatch"], [["Perplexity", *cells]])


if __name__ == "__main__":
    weight_formats()
    checkpoint_formats()
    fp8_rows()
