"""The processes that are measured: one real host without Ray, and a bare threaded echo.

Each prints where it listens, and then its clocks for every line that it reads. It ends with its standard input.
"""

import asyncio
import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from benchmarks.feeding.clocks import DEVICES, Clocks
from benchmarks.service.rig import tiny_model

HIDDEN, TOP_K, STEP_ROWS = 7168, 8, 1024  # DeepSeek-V3's rows, and a host's share of 8,192 on a v6e:4x8
KEY = b"benchmark"


def serve_host(tls: bool) -> None:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ["JAX_NUM_CPU_DEVICES"] = str(DEVICES)
    import jax

    import moe_cluster
    from moe_cluster.calls import Description, Limits
    from moe_cluster.serving.host.engine import Devices
    from moe_cluster.serving.host.server import HostServer
    from moe_cluster.serving.host.spec import Addresses, HostSpec, IngressOptions
    from moe_cluster.serving.process import tune_process
    from moe_cluster.spec import MeshShape
    from moe_cluster.wire import moe_pb2 as pb

    # On a CPU, a mesh without an exchange leaves more of the cores to the host. Its launches cost the same.
    mesh = MeshShape(data=DEVICES) if jax.default_backend() == "cpu" else None
    with tiny_model(HIDDEN, TOP_K) as model:
        experts = moe_cluster.load(model, load_format="dummy", mesh=mesh, max_batch_tokens=STEP_ROWS)
    sharding = experts.runtime.sharding
    description = Description("tiny", "olmoe", experts.describe().layers, sharding.buckets, Limits())
    placements = sharding.service_layout().placements
    spec = HostSpec(IngressOptions(KEY, tls), description, sharding.shape, placements, 1, KEY)
    devices = Devices(0, sharding.role, experts.runtime.start)
    server = HostServer(spec, devices, Addresses("127.0.0.1", "127.0.0.1"), pb.Host)
    tune_process()
    threading.Thread(target=asyncio.run, args=(server.serve(None),), daemon=True).start()
    route = server.endpoints.route
    answer_queries([route.port, route.certificate], lambda: server.engine.steps)


def serve_echo(size: int) -> None:
    def echo(connection: socket.socket) -> None:
        buffer = memoryview(bytearray(size))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while connection.recv_into(buffer, size, socket.MSG_WAITALL) == size:
            connection.sendall(buffer)

    def accept() -> None:
        while True:
            threading.Thread(target=echo, args=(listener.accept()[0],), daemon=True).start()

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=accept, daemon=True).start()
    answer_queries([listener.getsockname()[1], ""], lambda: 0)


def answer_queries(endpoint: list[Any], steps: Callable[[], int]) -> None:
    clocks = Clocks()
    print(json.dumps(endpoint), flush=True)
    for _ in sys.stdin:
        print(json.dumps(clocks.read() | {"steps": steps()}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    serve_echo(int(sys.argv[2])) if sys.argv[1] == "echo" else serve_host(sys.argv[1] == "tls")
