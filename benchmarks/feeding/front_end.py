"""The front-end's processor time for rows that come by plain gRPC, beside a bare gRPC echo's.

Beyond gRPC's own work, it sends and receives each byte once more, and copies the answer once. With small requests much
of its time is the interpreter's. Larger socket buffers and HTTP/2 frames change neither.
"""

import asyncio
import time
from typing import Any

import psutil

from benchmarks.feeding.clocks import Usage
from benchmarks.feeding.load import request
from benchmarks.feeding.servers import HIDDEN, STEP_ROWS, TOP_K
from benchmarks.service.peers import echo_server, grpc_stream
from benchmarks.service.rig import processes, service, tiny_model
from moe_cluster.calls import Inputs
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.messages import read_message, write_message

CLIENTS = 8


def measure(sizes: list[int], seconds: float) -> tuple[list[Usage], list[Usage]]:
    """The front-end's and the echo's, for requests of each size in tokens. All their threads are counted."""
    with (
        tiny_model(HIDDEN, TOP_K) as model,
        service(model, load_format="dummy", max_batch_tokens=STEP_ROWS) as address,
        echo_server() as echo,
    ):
        front_end = processes(address)[0]
        (bare,) = (child for child in psutil.Process().children() if "benchmarks.service.peers" in child.cmdline())
        rivals = (front_end, address, "/moe_cluster.v1.MoeCluster/ForwardStream"), (bare, echo, "/bare/Echo")
        with asyncio.Runner() as runner:
            usages = [[runner.run(_load(*rival, request(n, False), seconds)) for rival in rivals] for n in sizes]
    return [ours for ours, _ in usages], [theirs for _, theirs in usages]


async def _load(process: psutil.Process, address: str, method: str, inputs: Inputs, seconds: float) -> Usage:
    tensors = {field: array for field, array in inputs._asdict().items() if array is not None}
    message = write_message(pb.ForwardRequest(), tensors)
    streams = [grpc_stream(address, method) for _ in range(CLIENTS)]

    async def client(stream: Any, end: float) -> int:
        count = 0
        while time.monotonic() < end:
            await stream.write(message)
            reply = await stream.read()
            if len(reply) < inputs.x.nbytes:
                raise SystemExit(f"no rows came back: {read_message(pb.ForwardReply, reply).message}")
            count += 1
        return count

    async def run(seconds: float) -> int:
        return sum(await asyncio.gather(*(client(stream, time.monotonic() + seconds) for stream in streams)))

    await run(seconds / 5)
    before = sum(process.cpu_times()[:2])
    requests = await run(seconds)
    used = sum(process.cpu_times()[:2]) - before
    for stream in streams:
        await stream.done_writing()
    return Usage(0, requests, requests * inputs.nbytes, used, 0, 0, used)
