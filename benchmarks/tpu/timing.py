"""Times one layer on every path, on the TPU slice that this runs on. Start it on all of the slice's hosts at once.

python -m benchmarks.tpu.timing [--models NAME ...] [--tokens N ...]
"""

import argparse
import statistics
import time
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.tpu.cases import PATHS, plan_for
from benchmarks.tpu.models import MODELS
from moe_cluster.formats import round_up
from moe_cluster.layer import LayerWeights, Plan, abstract_weights
from moe_cluster.layer.forward import prefix_counts, step
from moe_cluster.planning.buckets import token_multiple
from moe_cluster.planning.slots import default_placement, slot_of_expert


def stand_in_weights(plan: Plan) -> LayerWeights[jax.Array]:
    """Made on the devices. A random router spreads tokens evenly; the experts' values do not change the work."""
    abstract, experts = abstract_weights(plan), plan.spec.num_experts
    slots = slot_of_expert(default_placement(experts, plan.size(plan.expert_axes)), experts)

    def make() -> LayerWeights[Any]:
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), abstract)
        router = jax.random.normal(jax.random.key(0), zeros.router.weight.shape) * plan.spec.hidden**-0.5
        return replace(zeros, router=replace(zeros.router, weight=router), slot_of_expert=jnp.asarray(slots))

    return jax.jit(make, out_shardings=jax.tree.map(lambda leaf: leaf.sharding, abstract))()


def seconds_per_step(plan: Plan, tokens: int, steps: int = 50) -> float:
    """The median of five runs of `steps`, each queued without waiting so that the host's time is hidden."""
    shape = (round_up(tokens, token_multiple(plan.spec.routing.top_k, plan.shape)), plan.spec.hidden)
    x = jax.jit(
        lambda: jax.random.normal(jax.random.key(1), shape, plan.spec.dtype), out_shardings=plan.token_sharding
    )()
    weights, layer = (
        stand_in_weights(plan),
        jax.jit(lambda x, weights: step(x, weights, plan, None, prefix_counts(tokens, tokens, plan))),
    )

    def run() -> float:
        started = time.perf_counter()
        for _ in range(steps):
            result = layer(x, weights)
        jax.block_until_ready(result)
        return (time.perf_counter() - started) / steps

    run()  # compiles
    return statistics.median(run() for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[128, 2048, 8192])
    options = parser.parse_args()
    if jax.default_backend() != "tpu":
        raise SystemExit("this needs a TPU: the time of any other device says nothing about one")
    print(
        f"{jax.device_count()} of {jax.devices()[0].device_kind}, JAX {jax.__version__}; microseconds for one layer\n"
    )
    print(f"| Layer | Tokens | {' | '.join(PATHS)} |\n|---|---|{'---|' * len(PATHS)}")
    for model in options.models:
        for tokens in options.tokens:
            times = (seconds_per_step(plan_for(MODELS[model], path, jax.devices()), tokens) for path in PATHS)
            print(f"| {model} | {tokens} | {' | '.join(f'{1e6 * seconds:.0f}' for seconds in times)} |", flush=True)


if __name__ == "__main__":
    main()
