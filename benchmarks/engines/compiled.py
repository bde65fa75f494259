"""One of granite's layers from inside `jax.jit`, against the plain call. `python -m benchmarks.engines.compiled`"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.service.rig import rows, service
from benchmarks.timing import GRANITE, medians, print_table
from moe_cluster import Client
from moe_cluster.checkpoint import open_model
from moe_cluster.layer import StackedExperts, fused_moe, make_mesh, make_plan, moe, shard_weights
from moe_cluster.spec import MeshShape

LAYER, TOKENS, CALLS = 3, (1, 16, 128, 1024), 40


def compare(tokens: int, address: str) -> list[str]:
    model, mesh = open_model(GRANITE), make_mesh(MeshShape(), jax.devices()[:1])
    spec, reader = model.specs[LAYER], model.reader(LAYER)
    plan = make_plan(spec, mesh)
    weights = shard_weights(reader, plan)
    experts = [reader.expert(index, slice(0, spec.experts.width)) for index in range(spec.num_experts)]
    w13 = jnp.stack([np.concatenate([one.gate.values, one.up.values]) for one in experts if one.gate])
    w2 = jnp.stack([one.down.values for one in experts])
    sharded = StackedExperts(w13, w2).shard(spec.routing, mesh)

    x = rows(tokens, spec.hidden)
    logits = list(np.random.default_rng(0).standard_normal((16, tokens, spec.num_experts), np.float32))
    on_device, logits_on_device = jnp.asarray(x), list(map(jnp.asarray, logits))

    def compiled(function: Callable[..., Any], *held: Any) -> Callable[[int], Any]:
        step = jax.jit(function)
        return lambda number: step(*held, on_device, logits_on_device[number % 16]).block_until_ready()

    def fused(w13: jax.Array, w2: jax.Array, x: jax.Array, logits: jax.Array) -> jax.Array:
        return fused_moe(x, w13, w2, None, None, None, None, logits, spec.routing.top_k, True, mesh, True, "silu")

    with Client(address) as client:
        rivals = {
            "forward": lambda number: client.forward(LAYER, x, router_logits=logits[number % 16]),
            "under jit": compiled(lambda x, logits: client.forward(LAYER, x, router_logits=logits)),
            "moe": compiled(lambda weights, x, logits: moe(x, weights, plan, logits), weights),
            "stacked": compiled(lambda experts, x, logits: experts(x, logits), sharded),
            "fused": compiled(fused, w13, w2),
        }
        answers = [np.asarray(rival(0), np.float32) for rival in rivals.values()]
        if any(np.linalg.norm(y - answers[0]) > 0.02 * np.linalg.norm(y) for y in answers):
            raise SystemExit("the answers differ")
        seconds = medians(rivals, CALLS, rounds=7)

    def over(name: str, base: str) -> str:
        return f"{seconds[name] / seconds[base]:.2f}"

    plain, layer = (f"{1e3 * seconds[name]:.2f}" for name in ("forward", "moe"))
    return [str(tokens), plain, over("under jit", "forward"), layer, over("stacked", "moe"), over("fused", "moe")]


def main() -> None:
    with service(GRANITE, layers=[LAYER], max_batch_tokens=max(TOKENS)) as address:
        table = [compare(tokens, address) for tokens in TOKENS]
    print_table(["Tokens", "`forward`, ms", "Under `jit`", "`moe`, ms", "`StackedExperts`", "`fused_moe`"], table)


if __name__ == "__main__":
    main()
