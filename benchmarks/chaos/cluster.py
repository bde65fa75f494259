"""A Ray head with the front-end, and two CPU nodes for each replica, labelled as the hosts of a TPU slice."""

import ctypes
import os
import re
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from benchmarks.network import Namespaces, Network, Node
from moe_cluster import Tls
from moe_cluster.actors.cluster import NO_REPORTS

HOSTS = 2  # of a slice
PORT = 50051
_RAY = [str(Path(sys.executable).with_name("ray")), "start", "--block", "--object-store-memory=80000000"]


class Cluster:
    def __init__(self, network: Network, folder: Path, log: IO[bytes]) -> None:
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        own = {"HOME": str(folder), "TPU_LOG_DIR": str(folder), "TPU_SKIP_MDS_QUERY": "1"}
        ray = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_enable_worker_prestart": "0"}
        unwanted = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME", "JAX_NUM_CPU_DEVICES")
        self._env = {name: value for name, value in os.environ.items() if name not in unwanted} | NO_REPORTS | own | ray
        self._network, self._folder, self._log = network, folder, log
        self.token, self.admin_token = secrets.token_hex(), secrets.token_hex()
        self.workers: dict[str, tuple[Node, int, int]] = {}  # by address, with its slice and its worker id
        self.head = network.add_node("head")
        join_network_of(self.head)
        self._start_ray(self.head, ["--head", "--num-cpus=0", "--include-dashboard=false"], {})

    def add_worker(self, slice: int, worker: int) -> Node:
        node = self._network.add_node(f"node{len(self._network.nodes)}")
        labels = {"TPU_ACCELERATOR_TYPE": "v6e-8", "TPU_TOPOLOGY": "2x4"}
        labels |= {"TPU_NAME": f"slice{slice}", "TPU_WORKER_ID": str(worker)}
        self._start_ray(node, [f"--address={self.head.ip}:6379", "--num-cpus=2", '--resources={"TPU": 4}'], labels)
        self.workers[node.ip] = node, slice, worker
        return node

    def serve(self, model: Path, flags: list[str]) -> subprocess.Popen[str]:
        where = ["--ray-address", f"{self.head.ip}:6379", "--platform", "cpu"]
        front = ["--listen", self.head.ip, "--port", str(PORT), "--cache-dir", str(self._folder / "cache")]
        command = [sys.executable, "-m", "moe_cluster", "serve", str(model), *where, *front, *flags]
        env = self._env | {"MOE_CLUSTER_TOKEN": self.token, "MOE_CLUSTER_ADMIN_TOKEN": self.admin_token}
        env["XDG_STATE_HOME"] = str(self._folder)
        return self.head.start(*command, env=env, stdout=self._log, stderr=self._log)

    @property
    def tls(self) -> Tls:
        """For clients, once the service has made its certificate."""
        return Tls(self._folder / "moe-cluster" / "tls" / "ca.pem")

    def outer_pid(self, address: str, pid: int) -> int:
        """Of a host, which knows only its number in its node's own namespace."""
        space = os.readlink(f"/proc/{self.workers[address][0].pid}/ns/pid")
        for process in self.host_processes():
            with suppress(OSError):
                (numbers,) = re.findall(r"NSpid:(.*)", Path(f"/proc/{process.pid}/status").read_text())
                if os.readlink(f"/proc/{process.pid}/ns/pid") == space and int(numbers.split()[-1]) == pid:
                    return process.pid
        raise LookupError(f"{address} has no host {pid}")

    def host_processes(self) -> Iterator[psutil.Process]:
        """Every host actor on the nodes that are up, whatever its generation."""
        spaces = {os.readlink(f"/proc/{node.pid}/ns/pid") for node, _, _ in self.workers.values()}
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                ours = os.readlink(f"/proc/{process.pid}/ns/pid") in spaces
                if ours and process.name().startswith("ray::Host") and process.status() != psutil.STATUS_ZOMBIE:
                    yield process

    def _start_ray(self, node: Node, flags: list[str], env: dict[str, str]) -> None:
        """Returns once it has joined."""
        command = [*_RAY, f"--node-ip-address={node.ip}", "--num-gpus=0", *flags]
        env = self._env | env | {"PYTHONUNBUFFERED": "1"}
        for _ in range(3):  # Ray allows a node 30 s, which a busy machine can miss
            ray = node.start(*command, env=env, stdout=subprocess.PIPE, stderr=self._log, text=True)
            if any("--block" in line for line in ray.stdout or ()):
                return
        raise RuntimeError(f"Ray did not start on {node.name}")


def join_network_of(node: Namespaces) -> None:
    """This thread, and those that it starts from now on, can reach the private network and nothing else."""
    with open(f"/proc/{node.pid}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), "cannot enter the private network")
