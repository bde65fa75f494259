"""`--ray-address` and `--tpu`, on local Ray nodes that are labelled as the four hosts of a v6e 4x4."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from moe_cluster.actors.cluster import LOOPBACK_ONLY, NO_REPORTS
from tests.service import COMMAND, Service, wait_until

pytestmark = [pytest.mark.slow]


def ray_environment(home):
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / "libtpu").mkdir()
    own = {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "TPU_LOG_DIR": str(home / "libtpu"),
        "TPU_SKIP_MDS_QUERY": "1",
    }
    ray = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_enable_worker_prestart": "0"}
    return NO_REPORTS | LOOPBACK_ONLY | own | ray


class Nodes:
    def __init__(self):
        self.home = Path(tempfile.mkdtemp(dir="/tmp"))  # short, for Ray's sockets
        self.env = ray_environment(self.home)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.cluster.fake_slice"], env=os.environ | self.env, **pipes
        )
        self.address = self.process.stdout.readline().strip()

    def add_host(self, worker):
        print(worker, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "added\n"

    def stop(self):
        started = psutil.Process(self.process.pid).children(recursive=True)
        self.process.communicate(timeout=120)
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        shutil.rmtree(self.home, ignore_errors=True)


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
    flags = "--ray-address", nodes.address, "--tpu", "v6e:4x4", "--platform", "cpu", "--exchange", "gather"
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
    assert "has no usable tpu device" in refusal(nodes, tiny, "--tpu", "v6e:4x4", "--start-timeout", "120")


def test_a_dead_head_keeps_no_replica_from_a_slice_that_is_whole():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        environment = os.environ | ray_environment(Path(home))
        subprocess.run([sys.executable, "-m", "tests.cluster.two_slices"], env=environment, check=True, timeout=400)
