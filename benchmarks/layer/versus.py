"""Times this checkout's `moe_cluster.load(...).forward` beside another's, on the rows of `benchmarks.layer`.

    git worktree add ../other COMMIT && (cd ../other && python setup.py build_ext --inplace)
    python -m benchmarks.layer.versus ../other

Each runs in a process of its own, and they take turns. Give this checkout as the other to see the machine's noise.
"""

import argparse
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.layer import shapes
from benchmarks.timing import Seconds, medians, print_table

# This runs in either checkout, so it may use only what both have.
_WORKER = """
import pickle, sys, time, torch, moe_cluster
from moe_cluster.kernels.cpu import native
experts = moe_cluster.load(sys.argv[1], range(int(sys.argv[2])))
reply = moe_cluster.__file__, native.is_built()
while True:
    pickle.dump(reply, sys.stdout.buffer)
    sys.stdout.flush()
    if not sys.stdin.buffer.peek():
        break
    layer, bits = pickle.load(sys.stdin.buffer)
    x, started = torch.from_numpy(bits).view(torch.bfloat16), time.perf_counter()
    y = experts.forward(layer, x)
    reply = time.perf_counter() - started, y.view(torch.int16).numpy()
"""


class Checkout:
    def __init__(self, folder: Path, checkpoint: str, layers: int) -> None:
        command = [sys.executable, "-P", "-c", _WORKER, checkpoint, str(layers)]
        environment = os.environ | {"PYTHONPATH": str(folder.resolve())}
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process: Any = subprocess.Popen(command, env=environment, **pipes)
        source, built = self._reply()
        if not (Path(source).is_relative_to(folder.resolve()) and built):
            raise SystemExit(f"{folder} must hold moe_cluster with its CPU kernel built; see --help")

    def forward(self, layer: int, x: torch.Tensor) -> tuple[Seconds, torch.Tensor]:
        pickle.dump((layer, x.view(torch.int16).numpy()), self._process.stdin)
        self._process.stdin.flush()
        seconds, bits = self._reply()
        return Seconds(seconds), torch.from_numpy(bits).view(torch.bfloat16)

    def close(self) -> None:
        self._process.communicate()

    def _reply(self) -> Any:
        return pickle.load(self._process.stdout)


def compare(this: Checkout, other: Checkout, cases: list[tuple[int, torch.Tensor]], rounds: int) -> list[str]:
    def rival(checkout: Checkout) -> Callable[[int], Seconds]:
        return lambda number: checkout.forward(*cases[number % len(cases)])[0]

    same = torch.equal(this.forward(*cases[0])[1], other.forward(*cases[0])[1])
    ours, theirs = medians({"this": rival(this), "other": rival(other)}, 40, rounds).values()
    return [f"{1e3 * ours:,.2f}", f"{1e3 * theirs:,.2f}", f"{ours / theirs:.2f}", "yes" if same else "no"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, metavar="FOLDER")
    parser.add_argument("--shape", choices=shapes.SHAPES, default="granite")
    parser.add_argument("--routing", choices=("uniform", "real"), default="uniform")
    parser.add_argument("--tokens", nargs="+", type=int, default=shapes.TOKENS)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()  # about the layers that are left out
    pools = [shapes.inputs(block, n, options.routing) for n, block in enumerate(shapes.stock_blocks(options.shape))]
    folders = Path(__file__).parents[2], options.other
    this, other = (Checkout(folder, shapes.checkpoint(options.shape), len(pools)) for folder in folders)
    rows = [[f"{n:,}", *compare(this, other, shapes.calls(pools, n), options.rounds)] for n in options.tokens]
    print_table(["Tokens", "This, ms", "Other, ms", "Ratio", "Same bits"], rows)
    this.close()
    other.close()


if __name__ == "__main__":
    main()
