"""What a connection may cost: one that is idle, slow, or nobody's."""

import dataclasses
import gc
import logging
import socket
import threading
import time
import tracemalloc
import weakref
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import moe_cluster
from moe_cluster.calls import Inputs
from moe_cluster.client.link import read_outcome
from moe_cluster.serving.frontend import server
from moe_cluster.serving.frontend.access import Access
from moe_cluster.transport import listening, threaded
from moe_cluster.transport.blocking import BlockingConnection
from moe_cluster.transport.buffers import BufferPool
from moe_cluster.transport.capacity import raise_file_limit
from moe_cluster.transport.frames import PREFIX
from moe_cluster.transport.handshake import Ticket
from moe_cluster.transport.workers import Workers
from moe_cluster.wire import direct
from tests.service import wait_until
from tests.serving import hosts
from tests.serving.certificates import Authority
from tests.serving.conftest import LIMITS, rows
from tests.serving.test_direct import TOKEN, ask, doors, receive, request, soon
from tests.serving.test_faults import health


@pytest.fixture
def transport():
    return "auto"


@pytest.fixture(params=["plain", "tls"])
def access(request, tmp_path):
    return Access(tls=Authority(tmp_path / "ours").issue("127.0.0.1") if request.param == "tls" else None)


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def connect(front, holder=0):
            connection = BlockingConnection(doors(front)[1], Ticket.issue(front.server.key, holder), soon())
            stack.callback(connection.close)
            return connection

        yield connect


@pytest.mark.parametrize("cut", [5, 500])
def test_a_pause_inside_a_small_frame_is_waited_out(make_front, access, connect, monkeypatch, cut):
    monkeypatch.setattr(threaded, "_IDLE_READS", 1)  # so that the connection is parked in the middle of the frame
    connection, payload = connect(make_front(access=access)), request(rows(15))
    data = PREFIX.pack(len(payload), direct.REQUEST, 1) + payload
    connection.socket.sendall(data[:cut])
    time.sleep(1.5)
    connection.socket.sendall(data[cut:])
    type, _, reply = receive(connection)
    np.testing.assert_array_equal(read_outcome(type, reply).y, rows(15) + 1)


def test_a_large_frame_that_arrives_steadily_never_counts_as_stalled(make_front, access, connect):
    front = make_front(access=access, limits=moe_cluster.Limits())
    connection = connect(front)
    (theirs,) = front.replica.servers[0]._public.connections
    connection.socket.sendall(PREFIX.pack(64 << 20, direct.REQUEST, 1))
    for _ in range(30):
        connection.socket.sendall(bytes(100_000))
        time.sleep(0.05)
    assert theirs.stalled_seconds(time.monotonic()) == 0


def test_workers_go_on_with_the_threads_that_they_have(monkeypatch, caplog):
    workers, first, second = Workers("test", 4), threading.Event(), threading.Event()
    workers.submit(first.wait)

    def refuse(_):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        workers.submit(second.set)
    first.set()
    assert second.wait(20)
    assert "out of threads" in caplog.text


def test_replies_that_are_read_late_are_right_and_keep_no_step_alive(make_front, access, connect, monkeypatch):
    answers, usual = [], hosts.ShardResult

    def remembered(y, *rest):
        answers.append(weakref.ref(y))
        return usual(y, *rest)

    monkeypatch.setattr(hosts, "ShardResult", remembered)
    limits = dataclasses.replace(LIMITS, max_queued_bytes=64 << 20)
    front = make_front(access=access, limits=limits)
    connection = connect(front)
    for id in range(100):
        connection.send(direct.REQUEST, id, direct.write_request(direct.Envelope(1), Inputs(rows(3000, id))))
    wait_until(lambda: front.traffic()["tokens"] == 300_000)
    wait_until(lambda: gc.collect() is None or not any(answer() is not None for answer in answers), 20)
    assert front.traffic()["queued_bytes"] > 1 << 20
    for _ in range(100):
        type, id, reply = receive(connection)
        np.testing.assert_array_equal(read_outcome(type, reply).y, rows(3000, id) + 1)


def test_idle_connections_hold_no_thread_and_little_memory(make_front, connect, monkeypatch):
    raise_file_limit()
    monkeypatch.setattr(threaded, "_IDLE_READS", 1)
    monkeypatch.setattr(threaded, "_MOST_WAITING", 8)
    front, threads = make_front(), threading.active_count()
    tracemalloc.start()
    try:
        connections = [connect(front, holder) for holder in range(400)]
        wait_until(lambda: threaded._workers.busy <= 4, 20)
        sizes = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/blocking.py")])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in sizes.traces) < 400 * 6000
    assert threading.active_count() < threads + 100
    assert [len(ask(connection, request(rows(2))).y) for connection in connections] == [2] * 400


def test_connections_past_the_limit_are_closed_and_a_freed_place_is_used_again(make_front, connect, monkeypatch):
    monkeypatch.setattr(listening, "most_connections", lambda: 5)
    front = make_front()
    connections = [connect(front, holder) for holder in range(5)]
    assert [len(ask(connection, request(rows(1))).y) for connection in connections] == [1] * 5
    with pytest.raises(ConnectionError):
        connect(front)
    connections[0].close()
    wait_until(lambda: len(front.replica.servers[0]._public.connections) == 4, 20)
    assert len(ask(connect(front), request(rows(1))).y) == 1


@pytest.mark.parametrize("kind", ["watch", "silent"])
@pytest.mark.parametrize("port", ["address", "health_address"])
def test_strangers_cannot_keep_clients_out_of_a_grpc_port(make_front, monkeypatch, caplog, kind, port):
    for limit in ("most_connections", "most_health_connections"):
        monkeypatch.setattr(server, limit, lambda: 24)
    front = make_front(ports=server.Ports(health_port=0), access=Access((TOKEN,)))
    earlier, address = front.connect(token=TOKEN, transport="grpc", retries=False), getattr(front.server, port)
    front.replica.open.clear()
    future = earlier.submit(1, rows(1))
    wait_until(lambda: front.replica.steps)
    with ExitStack() as stack, caplog.at_level(logging.WARNING):
        for _ in range(24):
            if kind == "silent":
                stack.enter_context(socket.create_connection(("127.0.0.1", int(address.split(":")[1]))))
                continue
            channel = stack.enter_context(grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]))
            stack.callback(health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest()).cancel)
        wait_until(lambda: "is nearly full" in caplog.text, 8)
        front.replica.open.set()
        with moe_cluster.Client(front.address, token=TOKEN, timeout=5) as client:
            assert len(client.forward(1, rows(2))) == 2
        assert len(health(address)) == 4
    assert len(future.result()) == 1


def test_a_buffer_is_reused_only_once_its_last_view_has_gone():
    pool = BufferPool(1 << 20)
    first = np.asarray(pool.take(300_000))
    first[:] = 1
    address, view = first.ctypes.data, np.ndarray((10, 10), np.int32, first.data[64:], 8)[2:]
    del first
    other = np.asarray(pool.take(300_000))
    assert other.ctypes.data != address
    del view
    assert pool.take(299_000)[0] == 1


def test_a_pool_keeps_no_more_than_its_limit():
    pool = BufferPool(1 << 20)
    for size in (100_000, 300_000, 2_000_000, 70_000):
        [pool.take(size) for _ in range(20)]
        assert 0 <= sum(len(memory) for idle in pool._idle.values() for memory in idle) <= 1 << 20
