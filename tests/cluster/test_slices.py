"""`--ray-address` and `--tpu`, on local Ray nodes that are labelled as the four hosts of a v6e 4x4."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from moe_cluster.actors.cluster import LOOPBACK_ONLY, NO_REPORTS
from tests.service import COMMAND, Service, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slices")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Nodes:
    def __init__(self):
        self.home, self.address, self.processes = Path(tempfile.mkdtemp(dir="/tmp")), f"127.0.0.1:{free_port()}", []
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        # Each TPU variable that is missing would be a request to the metadata server, by Ray or by libtpu.
        self.env = NO_REPORTS | LOOPBACK_ONLY | {
            "HOME": str(self.home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_enable_worker_prestart": "0",
            "AUTOSCALER_METRIC_PORT": str(free_port()),
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_LOG_DIR": str(self.home / "libtpu"),
        }  # fmt: skip
        (self.home / "libtpu").mkdir()
        port = self.address.split(":")[1]
        head = "--head", f"--port={port}", "--num-cpus=0", "--include-dashboard=false", f"--temp-dir={self.home}"
        self._start(*head, f"--ray-client-server-port={free_port()}")

    def add_host(self, worker):
        tpu = {
            "TPU_ACCELERATOR_TYPE": "v6e-16",
            "TPU_TOPOLOGY": "4x4",
            "TPU_NAME": "fake",
            "TPU_WORKER_ID": str(worker),
        }
        self._start(f"--address={self.address}", "--num-cpus=2", '--resources={"TPU": 4}', **tpu)

    def stop(self):
        parents = [psutil.Process(process.pid) for process in self.processes]
        for process in [*(child for parent in parents for child in parent.children(recursive=True)), *parents]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self.processes:
            process.wait()
        shutil.rmtree(self.home, ignore_errors=True)

    def _start(self, *flags, **env):
        ports = f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"
        command = [
            Path(sys.executable).with_name("ray"),
            "start",
            "--block",
            "--object-store-memory=80000000",
            *ports,
            *flags,
        ]
        log = self.home / f"node{len(self.processes)}.log"
        with log.open("w") as file:
            self.processes.append(subprocess.Popen(command, env=os.environ | self.env | env, stdout=file, stderr=file))
        wait_until(lambda: "Ray runtime started" in log.read_text() or self.processes[-1].poll() is not None)
        assert self.processes[-1].poll() is None, log.read_text()


@pytest.fixture(scope="module")
def nodes():
    nodes = Nodes()
    yield nodes
    nodes.stop()


def refusal(nodes, tiny, *flags):
    command = [
        *COMMAND,
        "serve",
        tiny.folder,
        "--ray-address",
        nodes.address,
        "--port",
        "0",
        "--cache-dir",
        nodes.home,
        *flags,
    ]
    result = subprocess.run(command, env=os.environ | nodes.env, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr.splitlines()[-1]


def test_no_slice_is_a_clear_error_after_a_bounded_wait(nodes, tiny):
    assert "no whole v6e:4x4 slice came free within 2 s" in refusal(
        nodes, tiny, "--tpu", "v6e:4x4", "--start-timeout", "2"
    )


def test_a_slice_is_reserved_whole_and_in_worker_order_though_a_host_comes_late(nodes, tiny):
    for worker in (2, 0, 3):
        nodes.add_host(worker)
    flags = "--ray-address", nodes.address, "--tpu", "v6e:4x4", "--platform", "cpu", "--exchange", "all_to_all"
    starting = Service(tiny.folder, *flags, env=nodes.env)
    wait_until(lambda: "waiting for a v6e:4x4 slice" in starting.log)
    nodes.add_host(1)

    with starting as service:
        tiny.check(service.client, 19)
        hosts = service.replica()["hosts"]
        assert len({host["node"] for host in hosts}) == 4
        raylets = [next(p for p in psutil.Process(host["pid"]).parents() if p.name() == "raylet") for host in hosts]
        assert [raylet.environ()["TPU_WORKER_ID"] for raylet in raylets] == ["0", "1", "2", "3"]


def test_hosts_without_a_usable_tpu_never_fall_back_to_the_cpu(nodes, tiny):
    assert "has no usable tpu device" in refusal(nodes, tiny, "--tpu", "v6e:4x4")
