"""Granite's experts in each weight format: perplexity, bytes, and one token's time. `python -m benchmarks.formats`"""

import functools
import math
import sys
from pydoc_data.topics import topics

import jax
import ml_dtypes
import numpy as np
import torch

import moe_cluster
from benchmarks.timing import GRANITE, medians, print_table
from moe_cluster.engine import Engine
from moe_cluster.integrations.transformers import from_pretrained, load_tokenizer
from moe_cluster.layer import Plan, moe
from moe_cluster.local import LocalExperts

FORMATS = {"bfloat16": None, "fp8": "fp8", "int8": "int8", "mxfp4": "mxfp4"}
# English prose that every Python carries: chapters of its language reference.
CHAPTERS = ("execmodel", "objects", "exceptions", "import")
WINDOW = 512


@torch.inference_mode()
def perplexity(experts: LocalExperts) -> float:
    tokenizer, model = load_tokenizer(GRANITE), from_pretrained(GRANITE, experts, dtype=torch.float32)
    windows = [torch.tensor([tokenizer.encode(" ".join(topics[name].split()))[:WINDOW]]) for name in CHAPTERS]
    return math.exp(np.mean([float(model(ids, labels=ids).loss) for ids in windows]))


def main() -> None:
    loaded = {name: moe_cluster.load(GRANITE, quantize=quantize) for name, quantize in FORMATS.items()}
    xs = list(np.random.default_rng(0).normal(size=(101, 1, 1024)).astype(ml_dtypes.bfloat16))
    arrays = jax.device_put(xs)

    def layer(engine: Engine, plan: Plan, number: int) -> None:
        moe(arrays[number % len(xs)], engine.weights[number % 24], plan).block_until_ready()

    def forward(experts: LocalExperts, number: int) -> None:
        experts.forward(number % 24, xs[number % len(xs)])

    times = [
        medians({name: functools.partial(layer, e.engine, e.engine.plan) for name, e in loaded.items()}, 96, rounds=9),
        medians({name: functools.partial(forward, e) for name, e in loaded.items()}, 96, rounds=9),
    ]
    rows, plain = [], loaded["bfloat16"].engine.weight_bytes
    for name, experts in loaded.items():
        size = f"{experts.engine.weight_bytes / 2**20:,.0f} ({experts.engine.weight_bytes / plain:.3f})"
        speeds = [f"{1e3 * seconds[name]:.2f} ({seconds['bfloat16'] / seconds[name]:.2f}x)" for seconds in times]
        print(name, *speeds, file=sys.stderr)
        rows.append([name, f"{perplexity(experts):.2f}", size, *speeds])
    print_table(["Format", "Perplexity", "Resident MiB", "One token by `moe`, ms", "By `forward`"], rows)


if __name__ == "__main__":
    main()
