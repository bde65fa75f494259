"""Times `moe_cluster.load(...).forward` on torch bfloat16 tensors, router included, beside its peers and the limit.

The peers are vLLM's CPU kernel, built from its source; transformers' default block; its loop over experts; that loop on
float32 weights; and `lax.ragged_dot`. torch is slow in bfloat16 on a CPU without such instructions. A peer that is
hopelessly slow is not run again on that layer. The limit's rates are measured between the turns.

One token is bound by memory, and 128 or more by arithmetic. At 16, some experts wait for one and some for the other.
"""

import argparse
import copy
import functools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import moe_cluster
from benchmarks.layer import shapes
from benchmarks.layer.limits import Gauge, Limit
from benchmarks.layer.peers import VLLM_PYTHON, RaggedDot, Vllm
from benchmarks.timing import medians, print_table

PEERS = ("vLLM", "transformers", "its loop", "in float32", "`ragged_dot`")
_HOPELESS_SECONDS, _HOPELESS_RATIO = 0.3, 20  # a peer past both would take minutes on more tokens, and is left out
_LEGEND = {"its loop": "transformers' loop", "in float32": "that loop in float32", "`ragged_dot`": "ragged_dot"}

Layer = Callable[[int, torch.Tensor], Any]


class Row(NamedTuple):
    shape: str
    routing: str
    tokens: int
    seconds: dict[str, float]  # of "ours", of the "limit", and of the peers that ran
    limit: Limit
    work: list[tuple[float, float]]  # of each call

    def set_limit(self, limits: list[Limit]) -> None:
        limit = self.limit.with_best_bandwidth(limits)
        self.seconds["limit"] = statistics.median(limit.seconds(*own) for own in self.work)

    def cells(self) -> list[str]:
        ours = self.seconds["ours"]
        fastest = min(self.seconds.get(peer, float("inf")) for peer in PEERS)
        peers = (f"{self.seconds[peer] / ours:.1f}x" if peer in self.seconds else "not run" for peer in PEERS)
        figures = f"{1e3 * ours:,.2f}", f"{self.seconds['limit'] / ours:.0%}", f"**{fastest / ours:.2f}x**"
        return [self.shape, self.routing, f"{self.tokens:,}", *figures, *peers]


def _stock(blocks: list[Any], implementation: str, layer: int, x: torch.Tensor) -> torch.Tensor:
    block = blocks[layer]
    block.experts.config._experts_implementation_internal = implementation
    y = block(x[None].to(block.experts.down_proj.dtype))
    return (y[0] if isinstance(y, tuple) else y).reshape(x.shape)


class Contest:
    def __init__(self, shape: str, gauge: Gauge) -> None:
        self._shape, self._gauge, self._blocks = shape, gauge, shapes.stock_blocks(shape)
        ours = moe_cluster.load(shapes.checkpoint(shape), range(len(self._blocks)))
        self._info, self.kernel = ours.describe().layer(0), ours.runtime.sharding.plan.kernel.name
        top_k, default = self._info.routing.top_k, self._blocks[0].experts.config._experts_implementation
        self.vllm = Vllm(self._blocks, top_k) if VLLM_PYTHON.parents[1].joinpath(".kernels-ready").exists() else None
        self._layers: dict[str, Layer] = {
            "ours": ours.forward,
            **({"vLLM": self.vllm} if self.vllm else {}),
            "transformers": functools.partial(_stock, self._blocks, default),
            "its loop": functools.partial(_stock, self._blocks, "eager"),
            # Twice the bytes, but torch is far quicker with them on a CPU without bfloat16 instructions.
            "in float32": functools.partial(_stock, [copy.deepcopy(block).float() for block in self._blocks], "eager"),
            "`ragged_dot`": RaggedDot(self._blocks, top_k),
        }
        self.limits: list[Limit] = []

    def run(self, routing: str, tokens: int) -> Row:
        pools = [shapes.inputs(block, number, routing) for number, block in enumerate(self._blocks)]
        cases = shapes.calls(pools, tokens)
        self._check(*cases[0])

        def rival(layer: Layer) -> Callable[[int], Any]:
            return lambda number: getattr(layer, "time", layer)(*cases[number % len(cases)])

        limits: list[Limit] = []
        rivals = {name: rival(layer) for name, layer in self._layers.items()}
        seconds = medians(rivals, 40, 9 if tokens < 128 else 5, each_round=lambda: limits.append(self._gauge.measure()))
        self.limits += limits
        limit = Limit.median(limits)
        hopeless = max(_HOPELESS_SECONDS, _HOPELESS_RATIO * seconds["ours"])
        self._layers = {name: layer for name, layer in self._layers.items() if seconds[name] < hopeless}
        row = Row(self._shape, routing, tokens, seconds, limit, [self._work(*case) for case in cases])
        row.set_limit(self.limits)
        return row

    def _check(self, layer: int, x: torch.Tensor) -> None:
        """By the median row: the peers route in bfloat16, which flips near ties."""
        ours = self._layers["ours"](layer, x).float()
        for name, peer in self._layers.items():
            errors = (peer(layer, x).float() - ours).norm(dim=1) / ours.norm(dim=1)
            if not errors.median() < 0.03:
                raise SystemExit(f"{name} and we differ by {errors.median():.2g} on {self._shape}")

    def _work(self, layer: int, x: torch.Tensor) -> tuple[float, float]:
        """The bytes of the experts that these tokens choose, and the operations."""
        ids = shapes.chosen(self._blocks[layer], x, self._info.routing.top_k)
        weights = 3 * self._info.hidden * self._info.width
        return 2 * weights * len(ids.unique()), 2 * weights * ids.numel()


def plot(rows: list[Row], file: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(row.shape for row in rows))
    figure = Figure((3.6 * len(names), 3.2), layout="constrained")
    for axes, shape in zip(figure.subplots(1, len(names), sharey=True, squeeze=False)[0], names, strict=True):
        own = [row for row in rows if (row.shape, row.routing) == (shape, rows[0].routing)]
        for name in ("ours", *PEERS):
            points = [
                (row.tokens, 100 * row.seconds["limit"] / row.seconds[name]) for row in own if name in row.seconds
            ]
            axes.plot(*zip(*points, strict=True), marker="o", label=_LEGEND.get(name, name))
        axes.axhline(100, color="grey", linestyle=":")
        axes.set(title=shape, xlabel="tokens", xscale="log", ylim=(0, 110))
        axes.set_xticks(shapes.TOKENS, map(str, shapes.TOKENS))
    figure.axes[0].set_ylabel("% of the machine's limit")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(file, dpi=100)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.layer", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=shapes.SHAPES, default=shapes.SHAPES)
    parser.add_argument("--routing", nargs="+", choices=("uniform", "real"), default=("uniform", "real"))
    parser.add_argument("--tokens", nargs="+", type=int, default=shapes.TOKENS)
    parser.add_argument("--plot", type=Path, default=Path("build/layer.png"), metavar="FILE")
    options, gauge, rows = parser.parse_args(), Gauge(), []
    limits: list[Limit] = []
    transformers.logging.set_verbosity_error()  # about the layers that are left out
    Path("build").mkdir(exist_ok=True)
    for shape in options.shapes:
        contest = Contest(shape, gauge)
        for tokens in options.tokens:
            for routing in options.routing:
                rows.append(contest.run(routing, tokens))
                print(*rows[-1].cells(), file=sys.stderr, flush=True)
        limits, kernel = limits + contest.limits, contest.kernel
        if contest.vllm:
            contest.vllm.close()
        del contest
    for row in rows:
        row.set_limit(limits)
    print(f"kernel {kernel}; {Limit.median(limits).with_best_bandwidth(limits)}")
    rows.sort(key=lambda row: (options.shapes.index(row.shape), options.routing.index(row.routing)))
    header = ["Layer", "Routing", "Tokens", "ms", "Of the limit", "Fastest peer", *PEERS]
    print_table(header, [row.cells() for row in rows])
    plot(rows, options.plot)


if __name__ == "__main__":
    main()
