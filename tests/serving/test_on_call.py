"""What whoever is on call is told: by the log, by `status`, and by an error's words."""

import asyncio
import errno
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest

import moe_cluster
from moe_cluster.cli import status
from moe_cluster.cli.main import parse
from moe_cluster.errors import one_line
from moe_cluster.monitoring import refusals
from moe_cluster.serving import ingress
from moe_cluster.serving.frontend.access import Access
from tests.serving.conftest import ONCE, rows

TOKEN = "0123456789abcdef0123"


def refusal_lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == refusals.__name__]


def test_each_kind_of_refusal_is_logged_once_in_a_while_with_its_sender(make_front, caplog, monkeypatch):
    front = make_front(access=Access((TOKEN,)))
    client, bad = front.connect(token=TOKEN), rows(2) * float("nan")

    def be_refused():
        for _ in range(20):
            with pytest.raises(moe_cluster.InvalidArgumentError):
                client.forward(1, bad)
            with pytest.raises(moe_cluster.UnauthenticatedError):
                front.client.status()

    be_refused()
    first = refusal_lines(caplog)
    assert 2 <= len(first) <= 3  # The front-end and a host each have a log.
    assert all(re.match(r"refused a request from 127\.0\.0\.1:\d+ with [A-Z_]+: ['\"]\w", line) for line in first)
    assert {line.split()[6] for line in first} == {"INVALID_ARGUMENT:", "UNAUTHENTICATED:"}
    monkeypatch.setattr(refusals, "_LOG_SECONDS", 0)
    be_refused()
    assert any("UNAUTHENTICATED (and 19 more since" in line for line in refusal_lines(caplog))


def test_a_clients_text_cannot_forge_a_line(caplog):
    refusals.RefusalLog().add(moe_cluster.InvalidArgumentError("a\nERROR \x1b[31m" + "b" * 9999), "192.0.2.1:1")
    (line,) = refusal_lines(caplog)
    assert line.isprintable() and len(line) < 500


@ONCE
@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_status_fails_when_no_replica_is_ready_but_still_says_why(flags, make_front, capsys):
    front = make_front(replicas=2)
    options = parse(["status", front.address, *flags])
    front.set_ready(False, 0)
    status.run(options)
    front.set_ready(False, 1)
    capsys.readouterr()
    with pytest.raises(moe_cluster.UnavailableError, match="no replica is ready"):
        status.run(options)
    assert "tiny" in capsys.readouterr().out


@ONCE
def test_status_dates_a_failure(front):
    reply = front.client.status()
    reply["replicas"][0] |= {"last_error": "host 1 died", "last_error_at": 1_700_000_000}
    assert re.search(r"last failure at 2023-11-1\d [\d:]+: host 1 died", "\n".join(status.render(reply)))


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (MemoryError(), "out of memory"),
        (OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)), "out of memory"),
        (
            RuntimeError("RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 2G"),
            "out of memory",
        ),
        (RuntimeError("can't start new thread"), "out of threads"),
        (RuntimeError("the link is down"), "the link is down"),
    ],
)
def test_running_out_is_said_in_those_words(error, words):
    assert one_line(error).startswith(words)


def test_a_request_that_finds_no_memory_is_told_so(front, monkeypatch):
    front.client.describe()
    with monkeypatch.context() as patch:
        patch.setattr(ingress, "check_call", lambda *_, **__: bytes(1 << 60))
        with pytest.raises(moe_cluster.ResourceExhaustedError, match="out of memory"):
            front.connect(retries=False).forward(1, rows(2))
    assert len(front.client.forward(1, rows(2))) == 2 and front.traffic()["queued_bytes"] == 0


def test_a_command_that_runs_out_ends_with_one_line():
    program = "from moe_cluster.cli import main, plan; plan.run = lambda _: bytes(1 << 60); main.main()"
    result = subprocess.run([sys.executable, "-c", program, "plan", "model"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "moe-cluster: out of memory (MemoryError)\n")


def test_two_sigterms_at_once_start_one_drain():
    from moe_cluster.service.launch import _stop_on_signals

    drains = []

    async def drain(seconds):
        drains.append(seconds)
        os.kill(os.getpid(), signal.SIGTERM)
        await asyncio.sleep(0.1)

    async def serve():
        async with asyncio.TaskGroup() as tasks:
            _stop_on_signals(SimpleNamespace(drain=drain), 5, tasks)
            os.kill(os.getpid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)
            await asyncio.sleep(20)

    with suppress(asyncio.CancelledError):
        asyncio.run(serve())
    assert drains == [5]
