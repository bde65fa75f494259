"""`status --watch`: the last few seconds of a service, redrawn until Ctrl-C."""

import os
import shutil
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final, NamedTuple, NoReturn

from moe_cluster.cli.figures import UNKNOWN, host_memory, host_step_time, latency_lines
from moe_cluster.cli.heat_map import heat_map
from moe_cluster.errors import DeadlineExceededError, UnavailableError
from moe_cluster.monitoring.windows import growth, recent_loads
from moe_cluster.wire.moe_pb2_dicts import HostDict, ReplicaDict, StatusReplyDict

_WINDOW_INTERVALS = 10
_MOST_HOSTS_SHOWN = 4  # of each replica


class Reading(NamedTuple):
    time: float
    status: StatusReplyDict


def watch(status: Callable[[], StatusReplyDict], interval: float) -> NoReturn:
    """A service that cannot be reached is an error at first. Later it is shown as such, and asked again."""
    readings = deque([Reading(time.monotonic(), status())], maxlen=_WINDOW_INTERVALS + 1)
    colour, trouble = sys.stdout.isatty() and not os.environ.get("NO_COLOR"), ""
    with _screen() as show:
        while True:
            earlier = readings[0] if len(readings) > 1 else None
            show([trouble] if trouble else frame(readings[-1], earlier, shutil.get_terminal_size(), colour))
            time.sleep(interval)
            try:
                reply, trouble = status(), ""
                readings.append(Reading(time.monotonic(), reply))
            except (UnavailableError, DeadlineExceededError) as error:
                trouble = f"no answer, trying again: {error}"
                readings.clear()


def frame(now: Reading, earlier: Reading | None, size: os.terminal_size, colour: bool) -> list[str]:
    status, before = now.status, earlier.status if earlier else None
    span = f"the last {now.time - earlier.time:.0f} s" if earlier else "since it started"
    lines = [f"{status['model']}{' (draining)' if status['draining'] else ''}: {span}", *_traffic(now, earlier)]
    lines += latency_lines(status["traffic"], before["traffic"] if before else None)
    hosts_before = {_identity(h): h for replica in (before["replicas"] if before else ()) for h in replica["hosts"]}
    for number, replica in enumerate(status["replicas"]):
        lines += _replica(number, replica, hosts_before)
    if loads := list(recent_loads(status, before)):
        lines += ["", *heat_map(loads, size.columns, size.lines - len(lines) - 1, colour)]
    return lines[: size.lines]


def _traffic(now: Reading, earlier: Reading | None) -> list[str]:
    traffic, before = now.status["traffic"], earlier.status["traffic"] if earlier else None
    fields: Final = ("requests", "tokens", "padding_tokens", "steps")
    counted = [before[field] for field in fields] if before else None
    requests, tokens, padding, steps = growth([traffic[field] for field in fields], counted)
    seconds, per = (now.time - earlier.time, "/s") if earlier else (1, "")
    batches = f"{tokens / steps:,.1f} tokens a step, {padding / (tokens + padding):.0%} padding" if tokens else UNKNOWN
    counts = {outcome["code"]: outcome["count"] for outcome in before["outcomes"]} if before else {}
    failed = [
        f"{count:,} {outcome['code']}"
        for outcome in traffic["outcomes"]
        if outcome["code"] != "OK" and (count := growth([outcome["count"]], [counts.get(outcome["code"], 0)])[0])
    ]
    return [
        f"{requests / seconds:,.0f} requests{per}, {tokens / seconds:,.0f} tokens{per}, "
        f"{traffic['queued_tokens']:,} tokens waiting, failed: {', '.join(failed) or 'none'}",
        f"batch: {batches}",
    ]


def _replica(number: int, replica: ReplicaDict, hosts_before: dict[tuple[str, int], HostDict]) -> list[str]:
    lines = ["replica {}: {state}, generation {generation}, {restarts:,} restarts".format(number, **replica)]
    if replica["state"] != "ready":
        return lines + ([f"  last failure: {replica['last_error']}"] if replica["last_error"] else [])

    def seconds(host: HostDict) -> float:
        before = hosts_before.get(_identity(host))
        return host["step_seconds"] - (before["step_seconds"] if before else 0)

    hosts = replica["hosts"]
    if len(hosts) > _MOST_HOSTS_SHOWN:  # a host that starts its steps late spends the least time in them
        lines[0] += f"; the extremes of {len(hosts)} hosts"
        hosts = sorted(hosts, key=seconds)
        hosts = [*hosts[: _MOST_HOSTS_SHOWN - 1], hosts[-1]]
    for host in hosts:
        step = host_step_time(host, hosts_before.get(_identity(host)))
        lines.append(f"  host {host['rank']}: step {step}, memory {host_memory(host)}")
    return lines


def _identity(host: HostDict) -> tuple[str, int]:
    return host["node"], host["pid"]


@contextmanager
def _screen() -> Iterator[Callable[[list[str]], None]]:
    """The terminal's second screen, without a cursor or wrapping. A pipe gets one frame after another."""
    if not sys.stdout.isatty():
        yield lambda lines: print(*lines, "", sep="\n", flush=True)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is put back
    try:
        print("\x1b[?1049h\x1b[?25l\x1b[?7l", end="")
        yield lambda lines: print("\x1b[H\x1b[K" + "\n\x1b[K".join(lines) + "\x1b[J", end="", flush=True)
    finally:
        print("\x1b[?7h\x1b[?25h\x1b[?1049l", end="", flush=True)
