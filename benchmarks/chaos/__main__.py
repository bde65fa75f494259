"""Injects faults, one at a time, into a service under load, and checks every answer.

It needs root, for network namespaces of its own, and ends with status 1 if a promise was broken.

A Ray head and two nodes for each slice serve a small model with `--step-timeout 4`. Threads share two clients, one on
the hosts' ingress and one on gRPC, both with TLS. A host is killed during start-up, and then the faults take turns:
either rank killed or frozen, a link cut, a node lost, and a host killed or frozen during a recovery, an update's
staging or its commit. With one replica, some deadlines are too short for a restart.
"""

import argparse
import itertools
import logging
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.chaos.clients import Clients, Reference
from benchmarks.chaos.cluster import HOSTS, PORT, Cluster
from benchmarks.chaos.faults import FAULTS, Target, wait_until
from benchmarks.network import Network, unavailable
from benchmarks.timing import print_table
from moe_cluster import Client

_FLAGS = ["--tpu", "v6e:2x4", "--max-batch-tokens", "32", "--exchange", "all_to_all"]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--replicas", type=int, choices=(1, 2), default=2)
    parser.add_argument("--faults", type=int, default=200, help="after the one during start-up (%(default)s)")
    parser.add_argument("--kinds", nargs="+", choices=FAULTS, default=list(FAULTS), help="they take turns")
    parser.add_argument("--step-timeout", default="4", metavar="SECONDS")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, default=Path("build/chaos.log"), help="the service's (%(default)s)")
    options = parser.parse_args()
    if reason := unavailable():
        sys.exit(reason)
    options.log.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="moe-chaos-") as folder,
        options.log.open("wb") as log,
        Network() as network,
    ):
        broken = run(Cluster(network, Path(folder), log), Path(folder) / "model", options)
    print(*(f"BROKEN: {promise}" for promise in broken) if broken else ["every promise was kept"], sep="\n")
    return bool(broken)


def run(cluster: Cluster, model: Path, options: argparse.Namespace) -> list[str]:
    """Returns the promises that were broken."""
    reference, rng, broken = Reference(model), random.Random(options.seed), []
    server = cluster.serve(
        reference.folders[0], [*_FLAGS, "--replicas", str(options.replicas), "--step-timeout", options.step_timeout]
    )
    logging.getLogger("moe_cluster.client.versions").setLevel(logging.ERROR)  # The weights are meant to change.
    for slice, worker in itertools.product(range(options.replicas), range(HOSTS)):
        cluster.add_worker(slice, worker)  # after the front-end, as on GKE
    wait_until(Path(cluster.tls.ca or "").exists, "the service's certificate")
    client = Client(address := f"{cluster.head.ip}:{PORT}", token=cluster.admin_token, tls=cluster.tls, timeout=120)
    callers = [
        Client(address, token=cluster.token, tls=cluster.tls, transport=transport) for transport in ("direct", "grpc")
    ]
    targets = [Target(cluster, client, number, rng, reference.versions) for number in range(options.replicas)]
    targets[0].while_starting("KILL")
    client.describe()
    # The service can open while the replica that was hit is still restarting.
    wait_until(lambda: all(target.status()["state"] == "ready" for target in targets), "every replica's start")

    recoveries = defaultdict(list)
    # With one replica, some deadlines are too short for a restart and some are long enough.
    with Clients(callers, reference, [120, 120] if options.replicas > 1 else [2, 120]) as clients:
        for number, kind in enumerate(itertools.islice(itertools.cycle(options.kinds), options.faults), start=1):
            time.sleep(rng.uniform(0.5, 1.5))
            target = rng.choice(targets)
            recoveries[kind].append(seconds := recover_from(kind, target))
            if any(host["cache_hits"] < host["compiles"] for host in target.status()["hosts"]):
                broken.append(f"fault {number}: a program was compiled anew")
            wait_until(lambda: len(list(cluster.host_processes())) == HOSTS * len(targets), "the old hosts' end")
            print(f"{number}: {kind} on replica {target.number}, back in {seconds:.1f} s", file=sys.stderr, flush=True)

    rows = [[kind, str(len(s)), f"{statistics.median(s):.1f}", f"{max(s):.1f}"] for kind, s in recoveries.items()]
    print_table(["Fault", "Times", "Median s to recover", "Longest"], rows)
    traffic = client.status()["traffic"]
    print(f"{traffic['relayed_tokens'] / traffic['tokens']:.0%} of the tokens came through the front-end")
    print(
        f"requests: {dict(clients.counts)}; {traffic['rerun_steps']} sent again; the longest: {clients.longest:.1f} s"
    )
    allowed = {"right"} if options.replicas > 1 else {"right", "DEADLINE_EXCEEDED"}
    broken += [
        f"{count} requests were {outcome}" for outcome, count in clients.counts.items() if outcome not in allowed
    ]
    broken += [] if clients.counts["right"] else ["no request was answered"]

    for caller in (client, *callers):
        caller.close()
    cluster.head.signal(server, signal.SIGKILL)
    killed = time.monotonic()
    wait_until(lambda: not list(cluster.host_processes()), "the end of a killed front-end's hosts")
    print(f"no host was left {time.monotonic() - killed:.1f} s after the front-end was killed")
    return broken


def recover_from(kind: str, target: Target) -> float:
    before = target.status()["generation"]
    since = FAULTS[kind](target)
    hit = before + kind.endswith("recovery")
    wait_until(lambda: (now := target.status())["generation"] > hit and now["state"] == "ready", "recovery")
    return time.monotonic() - since


if __name__ == "__main__":
    sys.exit(main())
