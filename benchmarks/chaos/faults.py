"""The faults. Each returns the time from which its replica could have recovered."""

import os
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.chaos.cluster import HOSTS, Cluster
from moe_cluster import Client
from moe_cluster.checkpoint import Model

_PATIENCE_SECONDS = 240
_COMMIT_SECONDS = 0.03  # about as long as one takes
_NOBODY = "02:00:00:00:00:01"  # a hardware address that no node has


def wait_until(condition: Callable[[], Any], what: str) -> Any:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{what} did not happen within {_PATIENCE_SECONDS} s")
        time.sleep(0.2)
    return value


@dataclass
class Target:
    """One replica."""

    cluster: Cluster
    client: Client
    number: int
    rng: random.Random
    versions: list[Model]  # The first is the one that is served.

    def status(self) -> dict[str, Any]:
        return dict(self.client.status()["replicas"][self.number])

    def wait_for_hosts_of(self, generation: int) -> None:
        wait_until(lambda: (now := self.status())["generation"] >= generation and now["hosts"], "a new generation")

    def signal(self, name: str, rank: int) -> float:
        host = self.status()["hosts"][rank]
        self.cluster.workers[host["address"]][0].run("bash", "-c", f"kill -{name} {host['pid']}")
        return time.monotonic()

    def while_starting(self, name: str, generation: int = 1) -> float:
        self.wait_for_hosts_of(generation)
        time.sleep(self.rng.uniform(0, 1.5))
        return self.signal(name, self.rng.randrange(HOSTS))

    def while_recovering(self, name: str) -> float:
        generation = self.status()["generation"]
        self.signal("KILL", self.rng.randrange(HOSTS))
        return self.while_starting(name, generation + 1)

    def while_updating(self, name: str, layers_read: int, seconds: float) -> float:
        """Strikes up to `seconds` after that many layers have been staged. After the last comes the commit."""
        host, struck = self.rng.choice(self.status()["hosts"]), list[float]()
        pid = self.cluster.outer_pid(host["address"], host["pid"])

        def strike(layer: Any) -> None:
            if layer["done"] == layers_read:
                time.sleep(self.rng.uniform(0, seconds))
                os.kill(pid, signal.Signals[f"SIG{name}"])
                struck.append(time.monotonic())

        self.versions.reverse()
        self.client.update(self.versions[0].name, timeout=_PATIENCE_SECONDS, on_progress=strike)
        served, wanted = self.client.describe().model_digest, self.versions[0].model_digest
        if served != wanted:
            raise SystemExit(f"BROKEN: after an update the service has {served}, not {wanted}")
        return struck[0]

    def lose_node(self, rank: int) -> float:
        """A power cut. A new node then takes its place, as KubeRay would see to."""
        node, slice, worker = self.cluster.workers.pop(self.status()["hosts"][rank]["address"])
        node.close()
        self.cluster.add_worker(slice, worker)
        return time.monotonic()

    def cut_link(self) -> float:
        """Packets between its two hosts vanish until the gang has been ended. Both still reach the head."""
        one, other = (self.cluster.workers[host["address"]][0] for host in self.status()["hosts"])
        ends, cut = ((one, other), (other, one)), time.monotonic()
        for node, peer in ends:
            node.run("ip", "neighbour", "replace", peer.ip, "lladdr", _NOBODY, "dev", "eth0", "nud", "permanent")
        wait_until(lambda: self.status()["state"] != "ready", "noticing the cut")
        for node, peer in ends:
            node.run("ip", "neighbour", "delete", peer.ip, "dev", "eth0")
        return cut


FAULTS: dict[str, Callable[[Target], float]] = {
    "kill-0": lambda target: target.signal("KILL", 0),
    "stop-1": lambda target: target.signal("STOP", 1),
    "link": Target.cut_link,
    "node-1": lambda target: target.lose_node(1),
    "kill-in-recovery": lambda target: target.while_recovering("KILL"),
    "kill-in-stage": lambda target: target.while_updating("KILL", 1, 0),
    "stop-in-commit": lambda target: target.while_updating("STOP", 2, _COMMIT_SECONDS),
    "kill-1": lambda target: target.signal("KILL", 1),
    "stop-0": lambda target: target.signal("STOP", 0),
    "node-0": lambda target: target.lose_node(0),
    "stop-in-recovery": lambda target: target.while_recovering("STOP"),
    "stop-in-stage": lambda target: target.while_updating("STOP", 1, 0),
    "kill-in-commit": lambda target: target.while_updating("KILL", 2, _COMMIT_SECONDS),
}
