"""Move a running service's experts so that its devices share the recent load evenly."""

import argparse
import json
from pathlib import Path

import numpy as np

from moe_cluster.balancing.placement_file import Placements
from moe_cluster.cli.connect import add_client_flags, client_options
from moe_cluster.client import Client
from moe_cluster.errors import ConfigError
from moe_cluster.wire.moe_pb2_dicts import RebalanceReplyDict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("address", metavar="ADDRESS", help="HOST:PORT")
    add("--dry-run", action="store_true", help="show the gain and the moves, and change nothing")
    add("--save", type=Path, metavar="FILE", help="write the resulting placements, for serve's --placement")
    add("--json", action="store_true", help="every field, for programs")
    add_client_flags(parser)


def run(options: argparse.Namespace) -> None:
    if "," in options.address:
        raise ConfigError("each server has placements of its own: rebalance one address at a time")
    with Client(options.address, timeout=10, **client_options(options)) as client:
        model = client.describe()
        client.timeout = None  # a large model's experts take minutes to read
        reply = client.rebalance(dry_run=options.dry_run)
    print(json.dumps(reply) if options.json else "\n".join(render(reply, options.dry_run)))
    if options.save:
        tables = {plan["layer"]: np.reshape(plan["placement"], (reply["devices"], -1)) for plan in reply["layers"]}
        Placements.of(model, reply["mesh"], tables).write(options.save.expanduser())


def render(reply: RebalanceReplyDict, dry_run: bool) -> list[str]:
    lines = ["layer  recent pairs  busiest device over the mean  moves (expert>device)"]
    for plan in reply["layers"]:
        gain = "{imbalance_before:.2f} to {imbalance_after:.2f}".format(**plan) if plan["pairs"] else "-"
        moves = " ".join("{expert}>{device}".format(**move) for move in plan["moves"])
        lines.append(f"{plan['layer']:5}  {plan['pairs']:12,}  {gain:>28}  {moves or 'none'}")
    count = sum(len(plan["moves"]) for plan in reply["layers"])
    if not any(plan["pairs"] for plan in reply["layers"]):
        return [*lines, "nothing to move: the service has had no tokens yet"]
    if not count:
        return [*lines, "nothing to move: no plan is better by 1%"]
    return [*lines, f"would make {count} moves" if dry_run else f"made {count} moves in {reply['seconds']:.1f} s"]
