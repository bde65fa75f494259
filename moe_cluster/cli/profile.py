"""Trace the next few steps on every host, and show where their time goes."""

import argparse
import io
import json
import time
import zipfile
from collections import defaultdict
from pathlib import Path

from moe_cluster.cli.connect import add_client_flags, client_options
from moe_cluster.cli.flags import whole_number
from moe_cluster.client import Client
from moe_cluster.errors import ConfigError, DeadlineExceededError
from moe_cluster.monitoring.traces import OTHER, STAGES, Operation, operations, timeline
from moe_cluster.wire.moe_pb2_dicts import ProfileReplyDict, TraceDict

_COLLECTING_SECONDS = 120  # for the hosts to write their traces and send them
_COLLECTIVES = "collectives"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("address", metavar="ADDRESS", help="HOST:PORT")
    add("--steps", type=whole_number(1, 1000), default=20, metavar="N", help="over all replicas (%(default)s)")
    add("--wait", type=whole_number(1, 60), default=10, metavar="SECONDS", help="for them, at most (%(default)s)")
    add("--output", type=Path, metavar="DIR", help="a new or empty folder; default: profile-DATE-TIME")
    add_client_flags(parser)


def run(options: argparse.Namespace) -> None:
    folder = options.output or Path(time.strftime("profile-%Y%m%d-%H%M%S"))
    try:
        if folder.exists() and any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty")
        reply = _capture(options)
        hosts = _save(reply["traces"], folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}") from None
    print(f"{reply['steps']:,} steps; ms in all, summed over each host's devices", *table(hosts), sep="\n")
    print(f"Open {folder / 'stages.json'} in Perfetto, or {folder} in XProf.")


def _capture(options: argparse.Namespace) -> ProfileReplyDict:
    with Client(options.address, **client_options(options)) as client:
        reply = client.profile(options.steps, max_seconds=options.wait, timeout=options.wait + _COLLECTING_SECONDS)
    if not reply["steps"]:
        raise DeadlineExceededError(f"no step ran in {options.wait} s; load the service meanwhile, as with `bench`")
    return reply


def _save(traces: list[TraceDict], folder: Path) -> dict[str, list[Operation]]:
    hosts = {}
    for trace in traces:
        name = "replica{replica}-rank{rank}".format(**trace)
        with zipfile.ZipFile(io.BytesIO(trace["zip"])) as archive:
            archive.extractall(folder / name)
        hosts[name] = [op for file in (folder / name).rglob("*.xplane.pb") for op in operations(file.read_bytes())]
    (folder / "stages.json").write_text(json.dumps({"traceEvents": timeline(hosts)}))
    return hosts


def table(hosts: dict[str, list[Operation]]) -> list[str]:
    """Collectives stand apart from their stages, since a host waits in them for the slowest."""
    spent: dict[str, dict[str, float]] = {name: defaultdict(float) for name in hosts}
    for name, ran in hosts.items():
        for op in ran:
            spent[name][_COLLECTIVES if op.collective else op.stage] += op.duration / 1000
    columns = [c for c in (*STAGES, OTHER, _COLLECTIVES) if any(c in host for host in spent.values())]
    rows = [["host", *columns]]
    rows += [[name, *(f"{host[c]:,.2f}" if c in host else "-" for c in columns)] for name, host in spent.items()]
    return [f"{name:17}" + "".join(f"{cell:>14}" for cell in cells) for name, *cells in rows]
