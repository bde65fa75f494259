"""Show a running service's hosts and load."""

import argparse
import json
import time

import numpy as np

from moe_cluster.cli.connect import add_client_flags, client_options
from moe_cluster.cli.figures import host_memory, host_step_time, latency_lines, over_mean
from moe_cluster.cli.flags import seconds
from moe_cluster.cli.watch import watch
from moe_cluster.client import Client
from moe_cluster.errors import UnavailableError
from moe_cluster.monitoring.slowness import describe
from moe_cluster.wire.moe_pb2_dicts import ReplicaDict, StatusReplyDict, TrafficDict, UpdateRecordDict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="ADDRESS", help="HOST:PORT")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="every field, for programs")
    form.add_argument("--watch", action="store_true", help="a live view with a heat map of the experts, until Ctrl-C")
    parser.add_argument("--interval", type=seconds, default=1.0, metavar="SECONDS", help="of --watch (%(default)s)")
    add_client_flags(parser)


def run(options: argparse.Namespace) -> None:
    with Client(options.address, timeout=10, **client_options(options)) as client:
        if options.watch:
            watch(client.status, options.interval)
        status = client.status()
    print(json.dumps(status) if options.json else "\n".join(render(status)))
    if status["draining"] or not any(replica["state"] == "ready" for replica in status["replicas"]):
        raise UnavailableError("the service is stopping" if status["draining"] else "no replica is ready")


def render(status: StatusReplyDict) -> list[str]:
    lines = [status["model"] + (" (draining)" if status["draining"] else "")]
    if status["model_digest"]:
        adapter = status["adapter"] and f", with the adapter {status['adapter']}"
        lines.append(f"weights {status['model_digest']}, from {status['source']}{adapter}")
    lines += map(_update, status["updates"])
    for number, replica in enumerate(status["replicas"]):
        summary = "{state}, generation {generation}, {restarts:,} restarts, {steps:,} steps".format(**replica)
        lines += [f"replica {number}: {summary}", *_replica(replica)]
    if status["dashboard"]:
        lines.append(f"Ray dashboard: {status['dashboard']}")
    lines += [
        *_traffic(status["traffic"]),
        *(f"slow at {_date(one['ended_at'])}, {describe(one)}" for one in status["slowest"]),
        "",
        "layer         pairs  busiest expert  busiest device  (over the mean)  weights",
    ]
    for layer in status["layers"]:
        ratios = (over_mean(np.array(load)) for load in (layer["expert_load"], layer["device_load"]))
        figures = layer["layer"], sum(layer["expert_load"]), *ratios, layer["weights_digest"]
        lines.append("{:5}  {:12,}  {:>14}  {:>14}  {:>33}".format(*figures).rstrip())
    return lines


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %X", time.localtime(seconds))


def _update(update: UpdateRecordDict) -> str:
    when = _date(update["started_at"])
    adapter = update["adapter"] and f" with the adapter {update['adapter']!r}"
    outcome = f"as {update['model_digest']}, with a pause of {update['pause_seconds']:.3f} s"
    detail = {"committed": f" {outcome}", "failed": f": {update['error']}"}.get(update["state"], "")
    return f"update at {when} to {update['source']!r}{adapter}: {update['state']}{detail}"


def _traffic(traffic: TrafficDict) -> list[str]:
    lines = [
        "{requests:,} requests, {tokens:,} tokens and {padding_tokens:,} of padding in {steps:,} steps",
        "waiting: {queued_tokens:,} tokens, {queued_bytes:,} bytes; requests sent again: {rerun_steps:,}",
        "through the front-end: {relayed_tokens:,} tokens",
    ]
    lines = [line.format(**traffic) for line in lines]
    if traffic["outcomes"]:
        lines.append("outcomes: " + ", ".join("{count:,} {code}".format(**outcome) for outcome in traffic["outcomes"]))
    return lines + latency_lines(traffic, None)


def _replica(replica: ReplicaDict) -> list[str]:
    lines = [f"  in Ray: {replica['name']}"] if replica["name"] else []
    if replica["last_error"]:
        when = f" at {_date(replica['last_error_at'])}" if replica["last_error_at"] else ""
        lines.append(f"  last failure{when}: {replica['last_error']}")
    if replica["mesh"]:
        lines.append(
            "  {platform} mesh {mesh}, kernel {kernel}".format(**replica)
            + f", {replica['weight_bytes'] / 2**20:,.0f} MiB of weights a device"
        )
    lines += ["  {bucket:5} tokens: {backend} with {exchange} ({reason})".format(**path) for path in replica["paths"]]
    lines += [f"  out of service: {path}" for path in replica["excluded"]]
    for host in replica["hosts"]:
        lines.append(
            "  host {rank}: pid {pid} on {address}, devices {devices}, {compiles} compiles".format(**host)
            + f", step {host_step_time(host, None)}, memory {host_memory(host)}"
            + f", ingress {host['ingress']}" * bool(host["ingress"])
        )
    return lines
