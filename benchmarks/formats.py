"""Granite's experts in each weight format: perplexity, bytes, and one token's time. `python -m benchmarks.formats`"""

import functools
import math
import sys
from pydoc_data.topics import topics

import ml_dtypes
import numpy as np
import torch

import moe_cluster
from benchmarks.timing import GRANITE, medians, print_table
from moe_cluster.integrations.transformers import from_pretrained, load_tokenizer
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
    xs = np.random.default_rng(0).normal(size=(101, 1, 1024)).astype(ml_dtypes.bfloat16)

    def one_token(experts: LocalExperts, number: int) -> None:
        experts.forward(number % 24, xs[number % len(xs)])

    seconds = medians({name: functools.partial(one_token, e) for name, e in loaded.items()}, calls=96, rounds=9)
    rows = []
    for name, experts in loaded.items():
        size, plain = experts.engine.weight_bytes, loaded["bfloat16"].engine.weight_bytes
        quality = "" if "--no-perplexity" in sys.argv else f"{perplexity(experts):.2f}"
        speed = f"{1e3 * seconds[name]:.2f} ({seconds['bfloat16'] / seconds[name]:.2f}x)"
        rows.append([name, quality, f"{size / 2**20:,.0f} ({size / plain:.3f})", speed])
    print_table(["Format", "Perplexity", "Resident MiB", "One token, ms"], rows)


if __name__ == "__main__":
    main()
