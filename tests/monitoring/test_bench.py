"""`bench`: its requests, its two loops, and the command against a real front-end."""

import asyncio
import json
import time
from dataclasses import replace

import numpy as np
import pytest

from moe_cluster import LayerInfo
from moe_cluster.cli import bench
from moe_cluster.cli.main import parse
from moe_cluster.errors import Error, ResourceExhaustedError
from moe_cluster.monitoring.loops import closed_loop, open_loop
from moe_cluster.monitoring.workload import make_requests
from moe_cluster.spec import Routing
from tests.serving.conftest import SPEC, front, make_front, transport  # noqa: F401


@pytest.mark.parametrize("skew", [0, 1, 2])
def test_the_skew_is_zipfs(skew):
    requests = make_requests([LayerInfo.of(0, replace(SPEC, routing=Routing(1)))], 64, skew, seed=0)
    counts = np.bincount(np.concatenate([request["topk_ids"][:, 0] for request in requests]))
    weights = np.arange(1.0, 9) ** -skew
    np.testing.assert_allclose(np.sort(counts)[::-1] / counts.sum(), weights / weights.sum(), atol=0.02)


def test_a_token_never_names_an_expert_twice():
    (request,) = make_requests([LayerInfo.of(0, SPEC)], 4096, 100, seed=0)
    assert (np.diff(np.sort(request["topk_ids"])) > 0).all()


def test_an_open_loop_charges_a_stall_to_every_request_that_was_due_in_it():
    stalls = [0.2]

    async def send():
        time.sleep(stalls.pop() if stalls else 0)  # the generator itself stands still

    samples = asyncio.run(open_loop(send, rate=1000, seconds=0.1))

    assert 70 < len(samples.latencies) < 130
    assert min(samples.latencies) >= 0.1


def test_a_closed_loop_keeps_its_clients_in_flight_and_counts_failures_apart():
    in_flight, seen = set(), []

    async def send():
        in_flight.add(number := len(seen))
        seen.append(len(in_flight))
        await asyncio.sleep(0.001)
        in_flight.remove(number)
        if number < 2:
            raise ResourceExhaustedError("full")

    summary = asyncio.run(closed_loop(send, clients=3, seconds=0.2)).summary(tokens=1)

    assert max(seen) == 3
    assert (summary["answered"], summary["failed"]) == (len(seen) - 2, {"RESOURCE_EXHAUSTED": 2})


def test_the_command_gives_a_table_json_and_a_plot(front, capsys, tmp_path):  # noqa: F811
    command = ["bench", front.address, "--seconds", "0.1", "--clients", "2", "--rate", "50", "--tokens", "5"]

    bench.run(parse([*command, "--skew", "1", "--layers", "3", "--json", "--plot", str(tmp_path / "plot.svg")]))

    closed, opened = json.loads(capsys.readouterr().out)["runs"]
    assert (closed["clients"], opened["rate"], closed["failed"], opened["failed"]) == (2, 50, {}, {})
    assert closed["tokens_per_second"] == pytest.approx(5 * closed["answered"] / closed["seconds"])
    assert {(step.layer, step.source) for step in front.replica.steps} == {(3, "topk")}
    assert "open loop, p99" in (tmp_path / "plot.svg").read_text()

    bench.run(parse(command))

    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["tiny:", "load", "2", "50/s"]


@pytest.mark.parametrize(("flags", "cause"), [(["--layers", "2"], "expected one of"), (["--plot", "a.txt"], ".png")])
def test_a_mistake_is_named_before_any_load(front, flags, cause):  # noqa: F811
    with pytest.raises(Error, match=cause):
        bench.run(parse(["bench", front.address, *flags]))
    assert not front.replica.steps


@pytest.mark.parametrize("flag", ["--rate=0", "--rate=nan", "--rate=5,", "--skew=-1", "--clients=0"])
def test_a_load_that_means_nothing_is_refused(flag, capsys):
    with pytest.raises(SystemExit):
        parse(["bench", "localhost:1", flag])
    assert "expected a" in capsys.readouterr().err
