"""Tokens a second when the clients' links are the bound. `python -m benchmarks.service.links`, as root.

The front-end and each host are nodes in namespaces. Each has a shaped link of its own to the clients, and they share an
unshaped one, as ICI would be. Rows that go straight to the hosts take turns with rows that go through the front-end.
"""

import asyncio
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.chaos.cluster import PORT, Cluster, join_network_of
from benchmarks.chaos.faults import wait_until
from benchmarks.network import Namespaces, Network, Node, unavailable
from benchmarks.service.rig import rows, tiny_model
from benchmarks.timing import print_table
from moe_cluster import AsyncClient, Client
from moe_cluster.monitoring.loops import closed_loop

HIDDEN, TOKENS, IN_FLIGHT, SECONDS = 1024, 16, 32, 5
_SHAPE = "root", "tbf", "rate", "16mbit", "burst", "32kb", "latency", "200ms"
_CLIENTS = "198.51.100.1"  # set aside for documentation, as the nodes' addresses are


def connect(clients: Namespaces, node: Node) -> None:
    name = f"to-{node.name}"
    cable = (
        "ip",
        "link",
        "add",
        "name",
        name,
        "netns",
        clients.pid,
        "type",
        "veth",
        "peer",
        "clients",
        "netns",
        node.pid,
    )
    subprocess.run(list(map(str, cable)), check=True)
    for end, device, peer in ((clients, name, node.ip), (node, "clients", _CLIENTS)):
        end.run("ip", "link", "set", "dev", device, "up")
        end.run("ip", "route", "add", peer, "dev", device)
        end.run("tc", "qdisc", "add", "dev", device, *_SHAPE)


def bytes_to_and_from(node: Node) -> int:
    (line,) = (line for line in node.run("cat", "/proc/net/dev").splitlines() if "clients:" in line)
    return sum(int(line.split(":")[1].split()[column]) for column in (0, 8))


async def measure(cluster: Cluster) -> list[str]:
    x, address = rows(TOKENS, HIDDEN), f"{cluster.head.ip}:{PORT}"
    clients = [AsyncClient(address, token=cluster.token, transport=way) for way in ("direct", "grpc")]
    right, rates, crossed = (await clients[1].forward(0, x)).astype(np.float32), [], 0.0
    for client in clients * 3:

        async def send(client: AsyncClient = client) -> None:
            if not np.allclose((await client.forward(0, x)).astype(np.float32), right, atol=0.03 * abs(right).max()):
                raise SystemExit("a wrong answer")

        before = bytes_to_and_from(cluster.head)
        run = await closed_loop(send, IN_FLIGHT, SECONDS)
        rates.append(TOKENS * run.summary(TOKENS)["requests_per_second"])
        if client is clients[0]:
            crossed = max(crossed, (bytes_to_and_from(cluster.head) - before) / (2 * x.nbytes * len(run.latencies)))
    for client in clients:
        await client.close()
    straight, relayed = statistics.median(rates[::2]), statistics.median(rates[1::2])
    return [f"{straight:,.0f}", f"{relayed:,.0f}", f"{straight / relayed:.2f}", f"{crossed:.2%}"]


def main() -> None:
    if reason := unavailable():
        sys.exit(reason)
    table = []
    with tempfile.TemporaryDirectory() as folder, Network() as network, tiny_model(HIDDEN) as model:
        cluster, clients = Cluster(network, Path(folder), sys.stderr.buffer), Namespaces()
        clients.run("ip", "link", "set", "dev", "lo", "up")
        clients.run("ip", "address", "add", _CLIENTS, "dev", "lo")
        connect(clients, cluster.head)
        join_network_of(clients)
        for hosts in (2, 4):
            while len(cluster.workers) < hosts:
                connect(clients, cluster.add_worker(0, len(cluster.workers)))
            flags = [
                "--hosts",
                str(hosts),
                "--load-format",
                "dummy",
                "--max-batch-tokens",
                "512",
                "--exchange",
                "gather",
            ]
            server = cluster.serve(Path(model), flags)
            with Client(f"{cluster.head.ip}:{PORT}", token=cluster.token) as client:
                client.describe()
            table.append([str(hosts), *asyncio.run(measure(cluster))])
            cluster.head.signal(server, signal.SIGINT)
            wait_until(lambda: not list(cluster.host_processes()), "the hosts' end")
            server.wait()
        clients.close()
    heads = "Straight to the hosts, tokens a second", "Through the front-end", "Ratio", "Bytes at the front-end"
    print_table(["Hosts", *heads], table)


if __name__ == "__main__":
    main()
