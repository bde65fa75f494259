"""One granite layer through the service, and in process. `python -m benchmarks.service.round_trip`"""

import functools
from contextlib import ExitStack

import ml_dtypes
import numpy as np

import moe_cluster
from benchmarks.service.rig import service
from benchmarks.timing import GRANITE, medians, print_table

LAYERS = 6
SERVICES = {"One host": {}, "Two hosts": {"hosts": 2}, "Two, deterministic": {"hosts": 2, "deterministic": True}}


def main() -> None:
    with ExitStack() as stack:
        ways: dict[str, moe_cluster.Experts] = {"In process": moe_cluster.load(GRANITE, range(LAYERS))}
        for name, own in SERVICES.items():
            address = stack.enter_context(service(GRANITE, layers=range(LAYERS), max_batch_tokens=128, **own))
            ways[name] = stack.enter_context(moe_cluster.Client(address))

        def call(experts: moe_cluster.Experts, xs: np.ndarray, number: int) -> None:
            experts.forward(number % LAYERS, xs[number % len(xs)])

        rows = []
        for tokens, calls in ((1, 100), (128, 10)):
            xs = np.random.default_rng(0).normal(size=(7, tokens, 1024)).astype(ml_dtypes.bfloat16)
            local, *remote = medians(
                {name: functools.partial(call, way, xs) for name, way in ways.items()}, calls
            ).values()
            rows.append([str(tokens), f"{1e3 * local:.1f}", *(f"{1e3 * s:.1f} ({s / local:.1f}x)" for s in remote)])
    print_table(["Tokens", *(f"{name}, ms" for name in ways)], rows)


if __name__ == "__main__":
    main()
