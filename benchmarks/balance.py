"""Our placements beside EPLB's, on granite's real routing. `python -m benchmarks.balance`

Each layer is planned on one half of a text and scored on the other, both ways round, in steps of 256 tokens.

The texts are 4,096 tokens of Python's language reference and of its standard library, and ± is the standard error over
layers. EPLB's placements get our spreading too, except in the column of equal shares, which is how it was published.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.balance_eplb import eplb
from benchmarks.balance_routing import recorded_routing
from benchmarks.timing import print_table
from moe_cluster.balancing.planner import Demand, Prices, count_moves, holdings, plan_placement
from moe_cluster.layer.copies import spread
from moe_cluster.planning.shares import device_load, imbalance
from moe_cluster.planning.slots import default_placement, slot_of_expert

EXPERTS, STEP_TOKENS = 32, 256

Planner = Callable[[np.ndarray, Demand], np.ndarray]
PLANNERS: dict[str, Planner] = {
    "Checkpoint order": lambda current, demand: current,
    "EPLB": lambda current, demand: eplb(demand.counts, *current.shape),
    "Ours, blind to traffic": lambda current, demand: plan_placement(current, demand, Prices(together=0)),
    "Ours": plan_placement,
}

_spread_steps = jax.jit(jax.vmap(jax.vmap(spread, (0, None, None, 0)), (0, None, None, None)))


class Score(NamedTuple):
    even: float  # busiest over mean, if copies took equal shares
    whole: float  # and as the layer spreads tokens
    per_step: float
    devices_per_token: float


def demand_of(ids: np.ndarray) -> Demand:
    return Demand(np.bincount(ids.reshape(-1), minlength=EXPERTS).astype(float), ids)


def score(table: np.ndarray, ids: np.ndarray) -> Score:
    devices, top_k = len(table), ids.shape[1]
    shards = ids.reshape(-1, devices, STEP_TOKENS // devices, top_k)
    first_slots = slot_of_expert(table.ravel(), EXPERTS)
    targets = np.asarray(_spread_steps(shards, table, first_slots, np.arange(devices))) // table.shape[1]
    steps = np.stack([np.bincount(step.reshape(-1), minlength=devices) for step in targets])
    return Score(
        imbalance(device_load(table, demand_of(ids).counts, rounds=0)),
        imbalance(steps.sum(axis=0)),
        float(np.mean([*map(imbalance, steps)])),
        holdings(targets.reshape(-1, top_k), devices).sum(axis=1).mean(),
    )


def halves(routing: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each layer, and each way round: the tokens to plan on, and those to score on."""
    split = [np.split(ids.astype(np.int32), 2) for ids in routing]
    return [(first, second) for first, second in split] + [(second, first) for first, second in split]


def mean_and_error(values: np.ndarray) -> str:
    """With its standard error over layers, whose two ways round are not independent."""
    layers = values.reshape(2, -1).mean(axis=0)
    return f"{layers.mean():.3f} ± {layers.std(ddof=1) / len(layers) ** 0.5:.3f}"


def chance_imbalance(devices: int, tokens: int) -> float:
    """What sampling alone gives perfectly even experts, without copies."""
    ids = np.random.default_rng(0).random((64, tokens, EXPERTS)).argsort()[..., :8]
    return float(np.mean([imbalance(np.bincount(draw.reshape(-1) % devices)) for draw in ids]))


def planning_seconds(experts: int, devices: int) -> float:
    rng = np.random.default_rng(0)
    ids = (rng.normal(size=experts) * 0.7 + rng.gumbel(size=(2048, experts))).argsort()[:, -8:]
    demand, started = Demand(np.bincount(ids.reshape(-1), minlength=experts), ids), time.process_time()
    plan_placement(default_placement(experts, devices, 1).reshape(devices, -1), demand)
    return time.process_time() - started


def main() -> None:
    texts = {kind: halves(routing) for kind, routing in recorded_routing().items()}
    for devices in (8, 16):
        start, rows = default_placement(EXPERTS, devices, spare_slots=1).reshape(devices, -1), []
        for name, planner in PLANNERS.items():
            plans = {kind: [planner(start, demand_of(seen)) for seen, _ in pairs] for kind, pairs in texts.items()}
            scores = [
                np.array([score(table, unseen) for table, (_, unseen) in zip(plans[kind], pairs, strict=True)])
                for kind, pairs in texts.items()
            ]
            turns = []
            for before, (seen, unseen) in zip(plans["prose"], texts["code"], strict=True):
                after = planner(before, demand_of(seen))
                turns.append((count_moves(before, after), score(before, unseen).whole, score(after, unseen).whole))
            even, _, per_step, needed = zip(*(text.mean(axis=0) for text in scores), strict=True)
            rows.append(
                [
                    name,
                    " / ".join(mean_and_error(text[:, 1]) for text in scores),
                    *("{:.3f} / {:.3f}".format(*pair) for pair in (per_step, even)),
                    "{:.2f} / {:.2f}".format(*needed),
                    "{:.1f} moves, {:.3f} to {:.3f}".format(*np.mean(turns, axis=0)),
                ]
            )
        noise = (chance_imbalance(devices, tokens) for tokens in (2048, STEP_TOKENS))
        print(
            "\n{} devices, prose / code; chance alone gives {:.3f} on a half, {:.3f} on a step".format(devices, *noise)
        )
        header = ["Busiest over mean", "Per step", "With equal shares", "Devices a token needs", "From prose to code"]
        print_table(["Placement", *header], rows)
    for experts, devices in ((32, 8), (256, 64), (256, 256)):
        print(f"planning a layer of {experts} experts on {devices} devices: {planning_seconds(experts, devices):.3f} s")


if __name__ == "__main__":
    main()
