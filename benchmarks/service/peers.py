"""What the service is measured against: a bare gRPC echo, and the same step as a Ray actor's method."""

import asyncio
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
import numpy as np

_UNLIMITED = [("grpc.max_receive_message_length", -1)]


@contextmanager
def echo_server() -> Iterator[str]:
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        yield f"127.0.0.1:{int(server.stdout.readline())}"


def grpc_stream(address: str, method: str = "/bare/Echo") -> Any:
    options = [*_UNLIMITED, ("grpc.use_local_subchannel_pool", 1)]
    return grpc.aio.insecure_channel(address, options).stream_stream(method)()


@contextmanager
def ray_actor(model: str) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    from moe_cluster.actors.cluster import embedded_cluster

    class Layer:
        def __init__(self) -> None:
            import moe_cluster

            self._experts = moe_cluster.load(model, load_format="dummy")

        def forward(self, x: np.ndarray) -> Any:
            return self._experts.forward(0, x)

    with embedded_cluster(1, dashboard=False):
        import ray

        environment = {"RAY_worker_niceness": "0", "JAX_PLATFORMS": "cpu"}
        actor = ray.remote(Layer).options(runtime_env={"env_vars": environment}).remote()
        yield lambda x: ray.get(actor.forward.remote(x))


async def _serve_echoes() -> None:
    async def echo(_: object, context: Any) -> None:
        while (message := await context.read()) is not grpc.aio.EOF:
            await context.write(message)

    handler = grpc.method_handlers_generic_handler("bare", {"Echo": grpc.stream_stream_rpc_method_handler(echo)})
    server = grpc.aio.server(handlers=[handler], options=_UNLIMITED)
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    await server.start()
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(0)


if __name__ == "__main__":
    asyncio.run(_serve_echoes())
