"""Start-ups that do not go the usual way, on real hosts."""

import signal
from pathlib import Path

import pytest

from tests.service import Service, is_running, wait_until

pytestmark = pytest.mark.slow

HANGING = {"PYTHONPATH": str(Path(__file__).parent / "hanging")}
FLAGS = "--hosts", 2, "--layers", 1, "--step-timeout", 8


def test_a_path_that_hangs_is_left_out_of_the_next_generation(tiny):
    with Service(tiny.folder, *FLAGS, env=HANGING) as service:
        replica = service.replica()
        assert replica["generation"] == 2
        assert replica["excluded"] == ["gmm_ep with all_to_all: failed: a step of the probe overran 8 s"]
        assert {path["exchange"] for path in replica["paths"]} == {"gather"}
        tiny.check(service.client, 5)


@pytest.mark.exhaustive
def test_a_path_that_hangs_and_was_asked_for_by_name_stops_start_up(tiny):
    service = Service(tiny.folder, *FLAGS, "--exchange", "all_to_all", env=HANGING)
    assert service.process.wait() == 1
    assert "no path passed the start-up check" in service.log.splitlines()[-1]


def test_fused_ep_serves_in_the_interpreter_and_says_so(tiny):
    with Service(tiny.folder, "--backend", "fused_ep", "--devices-per-host", 2, "--layers", 1) as service:
        tiny.check(service.client, 5)
        assert "interpreted" in service.replica()["kernel"]
        assert "for checking only" in service.log


def test_ctrl_c_while_the_hosts_start_leaves_nothing(tiny):
    service = Service(tiny.folder, "--hosts", 2)
    wait_until(lambda: sum("ray::Host" in process.name() for process in service.family() if is_running(process)) == 2)
    started = service.family()
    assert service.stop(signal.SIGINT) == 0
    assert not [process for process in started if is_running(process)]
    assert "Traceback" not in service.log


@pytest.mark.exhaustive
def test_a_killed_front_end_takes_its_cluster_along(tiny):
    with Service(tiny.folder, "--layers", 1) as service:
        started = service.family()
        service.process.kill()
        wait_until(lambda: not any(map(is_running, started)))  # Ray's agents take a minute to notice
