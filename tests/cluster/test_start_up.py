"""Start-ups that do not go the usual way, on real hosts."""

import re
import signal
import time
from pathlib import Path

import psutil
import pytest

from moe_cluster import Client
from moe_cluster.cli.status import render
from tests.service import Service, free_ports, is_running, wait_until

pytestmark = pytest.mark.slow

HANGING = {"PYTHONPATH": str(Path(__file__).parent / "hanging")}
FAILING = {"PYTHONPATH": str(Path(__file__).parent / "failing")}
FLAGS = "--hosts", 2, "--layers", 1, "--step-timeout", 8


@pytest.mark.exhaustive
def test_a_path_that_hangs_is_left_out_of_the_next_generation(tiny, tmp_path):
    with Service(tiny.folder, *FLAGS, "--cache-dir", tmp_path, env=HANGING) as service:
        replica = service.replica()
        assert replica["generation"] == 2
        assert replica["excluded"] == ["gmm_ep with all_to_all: failed: a step of the probe overran 8 s"]
        assert {path["exchange"] for path in replica["paths"]} == {"gather"}
        tiny.check(service.client, 5)


@pytest.mark.exhaustive
def test_a_path_that_hangs_and_was_asked_for_by_name_stops_start_up(tiny, tmp_path):
    service = Service(tiny.folder, *FLAGS, "--exchange", "all_to_all", "--cache-dir", tmp_path, env=HANGING)
    assert service.process.wait() == 1
    assert "no path passed the start-up check" in service.log.splitlines()[-1]


def test_a_kernel_that_hangs_and_a_device_that_is_busy_end_in_a_service(tiny, tmp_path):
    """The kernel hangs in the first generation, and the second finds the device still held."""
    flags = "--layers", 1, "--step-timeout", 3, "--exchange", "gather", "--cache-dir", tmp_path
    with Service(tiny.folder, *flags, env=FAILING | {"BUSY": "generation2-"}) as service:
        tiny.check(service.client, 5)
        replica = service.replica()
        assert (replica["generation"], replica["kernel"]) == (3, "xla")
        assert re.fullmatch(r"the cpu:\w+ kernel: gmm_ep with gather failed: .* overran 3 s", *replica["excluded"])
        assert "resource busy" in replica["last_error"] and abs(replica["last_error_at"] - time.time()) < 120
        line = r"\(moe-\w+-slice0-generation3-rank0 pid=\d+\) 1 CPU device, layer 1, kernel xla"
        wait_until(lambda: re.search(line, service.log), 30)  # Ray relays a host's log in its own time.


@pytest.mark.exhaustive
def test_a_device_that_stays_busy_is_an_error_only_after_the_start_timeout(tiny):
    service = Service(tiny.folder, "--layers", 1, "--start-timeout", 15, env=FAILING | {"BUSY": "generation"})
    assert service.process.wait() == 1
    assert service.log.count("is waiting for its devices") > 1
    assert "still busy after 15 s" in service.log.splitlines()[-1]


def test_one_replica_opens_the_service_while_another_that_was_ready_first_is_restarting(tiny, tmp_path):
    for gang in ("slice1-generation1", "slice0-generation2"):
        (tmp_path / gang).touch()
    gates = {"PYTHONPATH": str(Path(__file__).parent / "gated"), "GATES": str(tmp_path)}
    (port,) = free_ports(1)
    service = Service(tiny.folder, "--replicas", 2, "--layers", 1, "--port", port, env=gates)

    def first_host(number, state, generation):
        now = client.status()["replicas"][number]
        return (now["state"], now["generation"]) == (state, generation) and now["hosts"] and now["hosts"][0]["pid"]

    with Client(f"127.0.0.1:{port}", timeout=120) as client:
        psutil.Process(wait_until(lambda: first_host(0, "ready", 1))).kill()
        wait_until(lambda: first_host(0, "restarting", 2))
        psutil.Process(wait_until(lambda: first_host(1, "starting", 1))).kill()  # its next start is not held
    with service:
        tiny.check(service.client, 5)
        shown = "\n".join(render(service.client.status()))
        assert "replica 0: restarting, generation 2" in shown and "replica 1: ready, generation 2" in shown
        (tmp_path / "slice0-generation2").unlink()
        service.wait_for_generation(2)
        assert "Traceback" not in service.log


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
