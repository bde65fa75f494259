"""Real hosts under faults. A short form of `python -m benchmarks.chaos` is among them."""

import subprocess
import sys

import numpy as np
import psutil
import pytest

from benchmarks.network import unavailable
from tests.service import Service

pytestmark = pytest.mark.slow


def test_a_stuck_host_is_noticed_with_no_traffic_at_all(tiny):
    with Service(tiny.folder, "--layers", 1, "--step-timeout", 5) as service:
        psutil.Process(service.replica()["hosts"][0]["pid"]).suspend()
        service.wait_for_generation(2)
        assert ("overran 5 s" in service.replica()["last_error"], service.replica()["steps"]) == (True, 0)


def test_two_replicas_lose_no_request_to_a_short_run_of_chaos(tmp_path):
    if reason := unavailable():
        pytest.skip(reason)
    flags = (
        "--faults",
        "2",
        "--kinds",
        "kill-in-commit",
        "node-1",
        "--step-timeout",
        "6",
        "--log",
        tmp_path / "log",
    )
    result = subprocess.run([sys.executable, "-m", "benchmarks.chaos", *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr + (tmp_path / "log").read_text()


@pytest.mark.exhaustive
def test_deterministic_bits_survive_real_collectives_and_a_restart(tiny):
    with Service(tiny.folder, "--hosts", 4, "--layers", 1, "--deterministic", "--max-batch-tokens", 64) as service:
        x = tiny.rows(64)
        whole = service.client.forward(1, x)
        psutil.Process(service.replica()["hosts"][0]["pid"]).kill()
        np.testing.assert_array_equal([service.client.forward(1, row) for row in x], whole)
        np.testing.assert_array_equal(service.client.forward(1, x[::-1])[::-1], whole)
        tiny.check(service.client, 9)
