"""Loads one of `servers` with clients that wait for each answer, and says what that cost it."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.feeding.clocks import Usage
from benchmarks.feeding.servers import HIDDEN, KEY, TOP_K
from benchmarks.service.rig import rows
from moe_cluster.calls import Inputs
from moe_cluster.client.link import DirectLink, Outcome
from moe_cluster.transport.blocking import BlockingConnection
from moe_cluster.transport.endpoint import Endpoint
from moe_cluster.transport.handshake import Ticket
from moe_cluster.wire import fp8
from moe_cluster.wire.direct import Envelope, Reply


def request(tokens: int, in_fp8: bool) -> Inputs:
    """Every expert is skipped, so the rows are only carried."""
    x, ids = rows(tokens, HIDDEN), np.full((tokens, TOP_K), -1, np.int32)
    return Inputs(fp8.pack(x) if in_fp8 else x, None, ids, np.ones(ids.shape, np.float32))


class Server:
    def __init__(self, *arguments: object) -> None:
        command = [sys.executable, "-m", "benchmarks.feeding.servers", *map(str, arguments)]
        self._is_echo = arguments[0] == "echo"
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._process.stdout
        self._endpoint = Endpoint("127.0.0.1", *json.loads(self._process.stdout.readline()))

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def measure(self, clients: int, inputs: Inputs, seconds: float) -> Usage:
        calls = [self._echo(inputs) if self._is_echo else self._forward(inputs, n) for n in range(clients)]

        def run(seconds: float) -> int:
            end = time.monotonic() + seconds
            with ThreadPoolExecutor(clients) as pool:
                return sum(pool.map(lambda call: _repeat(call, end), calls))

        for _ in range(3):  # Buckets compile when they are first needed.
            run(seconds / 20)
        before = self._clocks()
        requests = run(seconds)
        after = self._clocks()
        return Usage.between(before, after, after["steps"] - before["steps"], requests, requests * inputs.nbytes)

    def _clocks(self) -> Any:
        assert self._process.stdout
        print(file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def _forward(self, inputs: Inputs, client: int) -> Callable[[], None]:
        connection = BlockingConnection(self._endpoint, Ticket.issue(KEY, client), time.monotonic() + 600)
        connection.receiver = link = DirectLink(connection)

        def call() -> None:
            outcomes: list[Outcome] = []
            link.request(Envelope(0, timeout=300), inputs, outcomes.append)
            while not outcomes:
                connection.read()
            (reply,) = outcomes
            if not isinstance(reply, Reply) or reply.y.shape != inputs.x.shape or reply.y[-1, :HIDDEN].any():
                raise SystemExit(f"skipped experts gave {reply}")

        return call

    def _echo(self, inputs: Inputs) -> Callable[[], None]:
        connection, buffer = socket.create_connection(self._endpoint[:2]), bytearray(inputs.nbytes)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def call() -> None:
            connection.sendall(buffer)
            connection.recv_into(buffer, len(buffer), socket.MSG_WAITALL)

        return call


def _repeat(call: Callable[[], None], end: float) -> int:
    count = 0
    while not count or time.monotonic() < end:
        call()
        count += 1
    return count
