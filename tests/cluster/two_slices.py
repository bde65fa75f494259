"""Two replicas reserve slices on labelled nodes, while one slice's head dies. It ends with status 0 if both get one."""

import asyncio
import os

import ray
from ray.cluster_utils import Cluster

from moe_cluster.actors.reservation import reserve
from moe_cluster.planning.chips import Slice

USUAL = {"object_store_memory": 80_000_000, "dashboard_agent_listen_port": 0, "include_dashboard": False}


def add_host(slice_name, worker):
    os.environ.update(TPU_ACCELERATOR_TYPE="v6e-8", TPU_TOPOLOGY="2x4", TPU_NAME=slice_name, TPU_WORKER_ID=str(worker))
    return cluster.add_node(num_cpus=2, resources={"TPU": 4}, **USUAL)


def slice_of(reservation):
    nodes = ray.util.placement_group_table(reservation.group)["bundles_to_node_id"].values()
    (name,) = {node["Labels"]["ray.io/tpu-slice-name"] for node in ray.nodes() if node["NodeID"] in nodes}
    return name


async def main():
    wanted = Slice.parse("v6e:2x4")
    add_host("whole", 0), add_host("whole", 1)
    first = await reserve(wanted, "first", 60)
    lone_head = add_host("broken", 0)
    second = asyncio.create_task(reserve(wanted, "second", 90))
    await asyncio.sleep(6)
    # Ray would now move a claim on the dead head to the one that the restart gives up, and neither could go on.
    cluster.remove_node(lone_head)
    first.release()
    await asyncio.sleep(2)
    again = asyncio.create_task(reserve(wanted, "first-again", 90))
    (winner,), _ = await asyncio.wait([second, again], timeout=30, return_when=asyncio.FIRST_COMPLETED)
    assert slice_of(winner.result()) == "whole"
    add_host("broken", 0), add_host("broken", 1)
    assert {slice_of(await second), slice_of(await again)} == {"whole", "broken"}


cluster = Cluster()
try:
    cluster.add_node(num_cpus=0, **USUAL)
    ray.init(cluster.address)
    asyncio.run(main())
finally:
    ray.shutdown()
    cluster.shutdown()
