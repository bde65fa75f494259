"""Quantised layers beside llama.cpp's and KTransformers' kernels. `python -m benchmarks.layer.quantised`

It needs `make peers`. Each of our ways meets the fastest peer with as many bits. Routing is uniform.

The peers are ggml, built for this CPU, with the operations of llama.cpp's MoE block, and kt-kernel. Their times leave
out Python, and ours include it.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import moe_cluster
from benchmarks.layer import shapes
from benchmarks.layer.ggml import Ggml
from benchmarks.layer.limits import Arithmetic, Gauge, Limit
from benchmarks.layer.peers import KT_FOLDER, KTransformers
from benchmarks.timing import medians, print_table


class Way(NamedTuple):
    bits: int
    quantize: str | None
    activations: Any = None

    def __str__(self) -> str:
        return (self.quantize or "bfloat16") + ", int8 activations" * bool(self.activations)

    @property
    def arithmetic(self) -> Arithmetic:
        return "bytes" if self.activations else "floats" if self.quantize in (None, "fp8") else "shorts"


class Result(NamedTuple):
    seconds: float
    peer: str
    peer_seconds: float
    limit: Limit
    work: tuple[float, float, Arithmetic]

    def cell(self, limits: list[Limit]) -> str:
        least = self.limit.with_best_bandwidth(limits).seconds(*self.work)
        return f"**{self.peer_seconds / self.seconds:.2f}x**, {least / self.seconds:.0%}"


WAYS = [
    Way(16, None),
    Way(8, "fp8"),
    *(
        Way(bits, name, rounded)
        for bits, name in ((8, "int8"), (4, "mxfp4"), (4, "int4"))
        for rounded in (None, "int8")
    ),
]
GGML_TYPES = {"bf16": 16, "q8_0": 8, "mxfp4": 4, "q4_0": 4, "q4_K": 4}
_ERRORS = {16: 0.03, 8: 0.06, 4: 0.25}  # of the median row, against bfloat16 weights
Results = dict[tuple[str, Way], dict[int, Result]]  # by shape and way, then by tokens


def peers_of(blocks: list[Any], top_k: int) -> dict[str, tuple[int, Any]]:
    """llama.cpp repacks what it can. Left as it is, Q4_K has a tiled kernel, which is quicker on many tokens."""
    peers: dict[str, tuple[int, Any]] = {}
    for type, bits in GGML_TYPES.items():
        if repacked := Ggml(blocks, top_k, type, repack=True):
            peers[f"ggml {type.upper()}, repacked"] = bits, repacked
        if (not repacked or type == "q4_K") and (plain := Ggml(blocks, top_k, type, repack=False)):
            peers[f"ggml {type.upper()}"] = bits, plain
    has_biases = hasattr(blocks[0].experts, "down_proj_bias")  # Our way into kt-kernel passes none.
    for element in ("mxfp4", "int4") if (KT_FOLDER / "kt_kernel").exists() and not has_biases else ():
        try:
            peers[f"kt-kernel {element}"] = 4, KTransformers(blocks, top_k, element)
        except subprocess.CalledProcessError as error:
            print(f"kt-kernel's {element} does not run here: {error}", file=sys.stderr)
    return peers


@torch.no_grad()
def contest(shape: str, counts: list[int]) -> tuple[Results, list[Limit]]:
    transformers.logging.set_verbosity_error()  # about the layers that are left out
    gauge, results = Gauge(), Results()
    blocks, limits = shapes.stock_blocks(shape), list[Limit]()
    ours = {
        way: moe_cluster.load(
            shapes.checkpoint(shape), range(len(blocks)), quantize=way.quantize, activations=way.activations
        )
        for way in WAYS
    }
    info = ours[WAYS[0]].describe().layer(0)
    peers = peers_of(blocks, info.routing.top_k)
    layers = {str(way): (way.bits, experts.forward) for way, experts in ours.items()} | peers
    pools = [shapes.inputs(block, number, "uniform") for number, block in enumerate(blocks)]
    for tokens in counts:
        cases, first = shapes.calls(pools, tokens), len(limits)
        right = ours[WAYS[0]].forward(*cases[0]).float()
        for name, (bits, layer) in layers.items():
            if not (error := ((layer(*cases[0]) - right).norm(dim=1) / right.norm(dim=1)).median()) < _ERRORS[bits]:
                raise SystemExit(f"{name} is wrong by {error:.2g} on {shape}")

        def rival(layer: Any, cases: Any = cases) -> Callable[[int], Any]:
            return lambda number: getattr(layer, "time", layer)(*cases[number % len(cases)])

        rivals = {name: rival(layer) for name, (_, layer) in layers.items()}
        seconds = medians(rivals, 40, 9 if tokens < 128 else 5, each_round=lambda: limits.append(gauge.measure()))
        print(
            shape,
            tokens,
            *(f"{name}: {1e3 * own:.3f} ms" for name, own in seconds.items()),
            sep="\n  ",
            file=sys.stderr,
        )
        limit = Limit.median(limits[first:])
        used = statistics.median(len(shapes.chosen(blocks[n], x, info.routing.top_k).unique()) for n, x in cases)
        operations = 2 * 3 * info.hidden * info.width * info.routing.top_k * tokens
        for way, experts in ours.items():
            size = experts.runtime.weights.bytes_per_device / len(blocks) * used / info.num_experts
            peer = min((name for name, (bits, _) in peers.items() if bits == way.bits), key=seconds.__getitem__)
            result = Result(seconds[str(way)], peer, seconds[peer], limit, (size, operations, way.arithmetic))
            results.setdefault((shape, way), {})[tokens] = result
    for _, peer in peers.values():
        getattr(peer, "close", tuple)()
    return results, limits


def plot(results: Results, file: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(shape for shape, _ in results))
    figure = Figure((4.4 * len(names), 3.6), layout="constrained")
    panels = dict(zip(names, figure.subplots(1, len(names), sharey=True, squeeze=False)[0], strict=True))
    for (shape, way), row in results.items():
        ratios, colour = (
            [r.peer_seconds / r.seconds for r in row.values()],
            f"C{[own.quantize for own in WAYS].index(way.quantize)}",
        )
        panels[shape].plot(list(row), ratios, "o-" if way.activations else "o--", color=colour, label=str(way))
        panels[shape].axhline(1, color="grey", linestyle=":")
        panels[shape].set(title=shape, xlabel="tokens", xscale="log")
        panels[shape].set_xticks(list(row), map(str, row))
    figure.axes[0].set(ylabel="times the fastest peer's speed", ylim=(0, None))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.layer.quantised", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=shapes.SHAPES, default=shapes.SHAPES)
    parser.add_argument("--tokens", nargs="+", type=int, default=shapes.TOKENS)
    parser.add_argument("--plot", type=Path, default=Path("build/quantised.png"), metavar="FILE")
    options, results, limits = parser.parse_args(), Results(), list[Limit]()
    for shape in options.shapes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as own:  # ggml's weights are never freed.
            found, measured = own.submit(contest, shape, options.tokens).result()
        results |= found
        limits += measured
    print(Limit.median(limits).with_best_bandwidth(limits))
    counts = [f"{tokens:,}" for tokens in options.tokens]
    rows = [[shape, str(way), *(r.cell(limits) for r in row.values())] for (shape, way), row in results.items()]
    print_table(["Layer", "Ours", *counts], rows)
    fastest = {(shape, way.bits): row for (shape, way), row in results.items()}
    rows = [
        [shape, str(bits), *(f"{1e3 * r.peer_seconds:,.2f} ({r.peer})" for r in row.values())]
        for (shape, bits), row in fastest.items()
    ]
    print_table(["Fastest peer, ms", "Bits", *counts], rows)
    plot(results, options.plot)


if __name__ == "__main__":
    main()
