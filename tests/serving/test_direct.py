"""The direct transport: who gets in, what a frame may be, and what happens where it cannot be reached."""

import asyncio
import os
import random
import socket
import threading
import time
import tracemalloc
from contextlib import ExitStack, suppress

import grpc
import numpy as np
import pytest

import moe_cluster
from moe_cluster.calls import Inputs
from moe_cluster.client import peers
from moe_cluster.client.link import read_outcome
from moe_cluster.serving.frontend import server
from moe_cluster.serving.frontend.access import Access
from moe_cluster.serving.host import server as host_server
from moe_cluster.serving.host.spec import Addresses, addresses_for
from moe_cluster.transport import handshake
from moe_cluster.transport.asynchronous import AsyncConnection
from moe_cluster.transport.blocking import BlockingConnection
from moe_cluster.transport.endpoint import Endpoint
from moe_cluster.transport.frames import PREFIX
from moe_cluster.transport.handshake import Ticket
from moe_cluster.transport.listening import Listener
from moe_cluster.wire import direct
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.direct import Envelope
from moe_cluster.wire.moe_pb2_grpc import MoeClusterStub
from tests.service import wait_until
from tests.serving.certificates import Authority
from tests.serving.conftest import LIMITS, rows

TOKEN = "client-" * 4


@pytest.fixture
def transport():
    return "auto"


def soon():
    return time.monotonic() + 20


def offer_of(front):
    with grpc.insecure_channel(front.address) as channel:
        return MoeClusterStub(channel).Describe(pb.DescribeRequest(direct=True)).offer


def doors(front):
    """The front-end's, and its first host's."""
    route = front.replica.link.hosts[0].route
    return front.server._direct.endpoint, Endpoint("127.0.0.1", route.port, route.certificate)


@pytest.fixture(params=["front-end", "host"])
def door(request, front):
    return doors(front)[request.param == "host"]


@pytest.fixture
def connect(front, door):
    made = []

    def connect():
        offer = offer_of(front)
        made.append(BlockingConnection(door, Ticket(offer.ticket, offer.secret), soon()))
        return made[-1]

    yield connect
    for connection in made:
        connection.close()


class Inbox(list):
    def admits(self, type, id, size):
        return type > 0

    def receive(self, type, id, payload):
        self.append((type, id, bytes(payload)))


def receive(connection):
    if not isinstance(connection.receiver, Inbox):
        connection.receiver = Inbox()
    connection.deadline = soon()
    while not connection.receiver:
        connection.read()
    return connection.receiver.pop(0)


def ask(connection, payload):
    connection.deadline = soon()
    connection.send(direct.REQUEST, 1, [payload])
    type, _, reply = receive(connection)
    return read_outcome(type, reply)


def request(x, **routing):
    return b"".join(direct.write_request(Envelope(1, timeout=1), Inputs(x, **routing)))


def test_our_client_sends_no_row_through_the_front_end(make_front, call):
    front = make_front(hosts=3)
    np.testing.assert_array_equal(call(front.address)(3, rows(900)), rows(900) + 3)
    assert (front.traffic()["tokens"], front.traffic()["relayed_tokens"]) == (900, 0)


@pytest.mark.parametrize("fault", ["other key", "wrong secret", "expired", "changed holder"])
def test_only_a_ticket_of_this_service_opens_a_connection(front, door, fault, monkeypatch):
    if fault == "expired":
        monkeypatch.setattr(handshake, "_LIFE_SECONDS", -1)
    own = Ticket.issue(handshake.new_key() if fault == "other key" else front.server.key, 7)
    own = {
        "wrong secret": Ticket(own.public, bytes(32)),
        "changed holder": Ticket(b"x" + own.public[1:], own.secret),
    }.get(fault, own)
    with pytest.raises(ConnectionError):
        BlockingConnection(door, own, soon())


def test_a_request_without_the_handshake_reaches_no_step(front, door):
    with socket.create_connection(door[:2]) as stranger, suppress(ConnectionResetError):
        stranger.sendall(PREFIX.pack(len(payload := request(rows(1))), direct.REQUEST, 1) + payload)
        assert stranger.recv(1) == b""
    assert front.traffic()["requests"] == 0


def test_a_clients_ticket_does_not_open_the_port_that_hosts_keep_for_each_other(front):
    own = front.replica.servers[0].endpoints.own
    with pytest.raises(ConnectionError):
        BlockingConnection(own, Ticket.issue(front.server.key, 0), soon())


def test_an_offer_needs_the_token_and_the_token_never_travels_on_a_direct_connection(make_front, monkeypatch):
    front, sent, usual = make_front(access=Access((TOKEN,))), [], BlockingConnection.send
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        offer_of(front)
    monkeypatch.setattr(BlockingConnection, "send", lambda *given: (sent.extend(given[3]), usual(*given)))
    client = front.connect(token=TOKEN)
    for _ in range(2):
        client.forward(1, rows(1))
    assert sent
    assert TOKEN.encode() not in b"".join(sent)


def test_a_frame_past_the_limit_is_refused_before_any_of_it_is_held(front, connect):
    connection = connect()
    tracemalloc.start()
    try:
        connection.socket.sendall(PREFIX.pack(2**32 - 1, direct.REQUEST, 5) + bytes(1000))
        type, id, payload = receive(connection)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert (id, "max_message_bytes" in str(read_outcome(type, payload))) == (5, True)


@pytest.mark.parametrize("scale", [1, pytest.param(100, marks=[pytest.mark.slow, pytest.mark.exhaustive])])
def test_damaged_requests_are_answered_or_refused_and_nothing_is_kept(front, connect, scale):
    rng, connection, kinds, ids = random.Random(scale), connect(), set(), np.zeros((2, 3), np.int64)
    wholes = [request(rows(0)), request(rows(600)), request(rows(2), topk_ids=ids, topk_weights=rows(2)[:, :3])]
    for _ in range(400 * scale):
        data = bytearray(rng.choice(wholes))
        for _ in range(rng.randrange(1, 4)):
            at, size = rng.choice([rng.randrange(80), rng.randrange(len(data) + 1)]), rng.choice([0, 1, 1, 1, 9])
            data[at : at + rng.choice([size, size, size, 0, 2])] = rng.randbytes(size)
        kinds.add(type(ask(connection, bytes(data))))
    rare = {moe_cluster.DeadlineExceededError, moe_cluster.WeightsChangedError, moe_cluster.ResourceExhaustedError}
    assert kinds - rare == {direct.Reply, moe_cluster.InvalidArgumentError}
    np.testing.assert_array_equal(ask(connection, request(rows(2))).y, rows(2) + 1)
    assert front.traffic()["queued_bytes"] == 0


def test_random_bytes_after_the_handshake_harm_nobody_else(front, connect):
    for seed in range(20):
        rng = random.Random(seed)
        frames = (PREFIX.pack(rng.choice([0, 5, 99, 70000]), rng.randrange(11), 1) + rng.randbytes(99) for _ in "abc")
        with suppress(OSError):
            (connection := connect()).socket.sendall(b"".join(frames))
        connection.close()
    np.testing.assert_array_equal(front.client.forward(1, rows(2)), rows(2) + 1)
    wait_until(lambda: front.traffic()["queued_bytes"] == 0, 20)


@pytest.mark.parametrize("seed", range(20))
def test_frames_are_the_same_however_their_bytes_are_cut(seed):
    rng = random.Random(seed)
    frames = [(rng.randrange(4), n, rng.randbytes(rng.choice([0, 1, 300, 32768, 32769, 200_000]))) for n in range(30)]
    data = memoryview(b"".join(PREFIX.pack(len(payload), type, id) + payload for type, id, payload in frames))

    connection = AsyncConnection(None, None)
    connection.receiver = got = Inbox()
    while data:
        buffer = connection.get_buffer(-1)
        count = min(len(buffer), len(data), rng.choice([1, 7, 16, 5000, 10**6]))
        buffer[:count], data = data[:count], data[count:]
        connection.buffer_updated(count)
    assert got == [frame for frame in frames if frame[0]]


def test_a_connection_that_the_loop_has_watched_still_waits_in_the_kernel(front):
    """Otherwise it is parked after every request, which adds a third to a small call."""
    front.client.forward(1, rows(1))
    connections = front.server._direct.connections
    assert connections
    wait_until(lambda: all(os.get_blocking(connection._socket.fileno()) for connection in connections.copy()), 5)


def test_connections_that_never_read_their_replies_lose_their_room(front, connect):
    for connection in [connect() for _ in range(8)]:
        with suppress(OSError):
            for id in range(60):
                connection.deadline = time.monotonic() + 0.2
                connection.send(direct.REQUEST, id, [request(rows(3000))])
    time.sleep(0.6)
    client = front.connect(transport="auto", retries=False)
    np.testing.assert_array_equal(client.forward(3, rows(3000)), rows(3000) + 3)
    wait_until(lambda: front.traffic()["queued_bytes"] == 0, 60)


def test_half_a_frame_holds_its_room_only_until_another_client_needs_it(front):
    offers = [offer_of(front) for _ in range(8)]
    held = [
        BlockingConnection(doors(front)[1], Ticket.issue(front.server.key, n), soon()) for n, _ in enumerate(offers)
    ]
    for connection in held:
        connection.socket.sendall(PREFIX.pack(LIMITS.max_message_bytes - 4096, direct.REQUEST, 1))
    wait_until(lambda: front.traffic()["queued_bytes"] > 0.9 * LIMITS.max_queued_bytes)
    time.sleep(0.6)
    assert len(front.client.forward(3, rows(3000))) == 3000
    for connection in held:
        connection.close()


class PortForward:
    """Carries the gRPC port alone, to an address at which the service's other ports are closed, or else silent."""

    def __init__(self, front, stack, silent):
        target, listener = ("127.0.0.1", int(front.address.split(":")[1])), socket.create_server(("127.0.0.2", 0))
        self.address = f"127.0.0.2:{listener.getsockname()[1]}"
        if silent:
            stack.enter_context(socket.create_server(("127.0.0.2", doors(front)[0].port)))
        threading.Thread(target=self._accept, args=(stack.enter_context(listener), target), daemon=True).start()

    def _accept(self, listener, target):
        with suppress(OSError):
            while ends := (listener.accept()[0], socket.create_connection(target)):
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError), source:
            while data := source.recv(65536):
                sink.sendall(data)


@pytest.mark.parametrize("silent", [False, True])
def test_through_a_port_forward_the_client_uses_grpc_and_says_so_once(front, caplog, silent):
    with ExitStack() as stack:
        address = PortForward(front, stack, silent).address
        with moe_cluster.Client(address, timeout=5) as client:
            for seed in range(3):
                np.testing.assert_array_equal(client.forward(1, rows(2, seed)), rows(2, seed) + 1)
        assert (caplog.text.count("using gRPC"), front.traffic()["relayed_tokens"]) == (1, 6)
        strict = stack.enter_context(moe_cluster.Client(address, timeout=1, transport="direct"))
        with pytest.raises((moe_cluster.UnavailableError, moe_cluster.DeadlineExceededError)):
            strict.forward(1, rows(1))


def test_hosts_that_cannot_be_reached_are_served_through_the_front_end(make_front, call):
    front = make_front(hosts_listen="127.0.0.3")
    np.testing.assert_array_equal(call(front.address, transport="direct")(1, rows(5)), rows(5) + 1)
    assert front.traffic()["relayed_tokens"] == 5


def test_clients_follow_the_hosts_through_a_restart(front):
    front.client.forward(1, rows(1))
    front.set_ready(False)
    front.set_ready(True)

    def goes_straight():
        before = front.traffic()["relayed_tokens"]
        front.client.forward(1, rows(1))
        return front.traffic()["relayed_tokens"] == before

    wait_until(goes_straight, 20)


def test_an_unknown_transport_is_refused_by_name():
    with pytest.raises(moe_cluster.ConfigError, match="transport: expected one of auto, grpc, direct, got 'tcp'"):
        moe_cluster.Client("127.0.0.1:1", transport="tcp")


@pytest.mark.parametrize(
    ("listen", "own", "expected"),
    [
        ("127.0.0.1", "192.0.2.1", Addresses("192.0.2.1", "127.0.0.1")),
        ("localhost", "192.0.2.2", Addresses("192.0.2.2", None, "192.0.2.2")),
        ("0.0.0.0", "192.0.2.1", Addresses("192.0.2.1", "0.0.0.0")),
        ("0.0.0.0", "192.0.2.2", Addresses("192.0.2.2", "192.0.2.2", "192.0.2.2")),
    ],
)
def test_a_host_listens_no_more_widely_than_the_front_end(listen, own, expected):
    assert addresses_for(listen, own, front="192.0.2.1") == expected


def test_an_async_client_serves_many_loops_in_turn(front):
    client = moe_cluster.AsyncClient(front.address, timeout=10)
    for _ in range(70):
        assert len(asyncio.run(client.forward(1, rows(1)))) == 1


def test_forked_children_do_not_share_one_limit(make_front):
    """A successor is what a child gets. Each opens a link and a blocking connection."""
    front = make_front()
    front.client.forward(1, rows(1))
    for _ in range(40):
        child = front.connect()
        child._cores[os.getpid()] = front.client._first_core.successor()
        assert [len(child.forward(1, rows(1))) for _ in range(2)] == [1, 1]


def test_a_host_that_refused_one_dial_is_tried_again(make_front, monkeypatch):
    front, real, failed = make_front(), peers.dial, []

    async def dial(door, *rest):
        if door.port == front.replica.link.hosts[0].route.port and not failed:
            failed.append(1)
            raise ConnectionResetError
        return await real(door, *rest)

    monkeypatch.setattr(peers, "dial", dial)
    front.client.forward(1, rows(1))
    wait_until(lambda: front.client._first_core.pool.upstreams[0].peers.gangs, 20)


def test_a_client_with_tls_sends_no_rows_in_the_clear(make_front, tmp_path, monkeypatch, caplog):
    """As behind a proxy that ends TLS: gRPC is encrypted, and the service's own listeners are not."""
    for module in (server, host_server):
        monkeypatch.setattr(module, "Listener", lambda bound, key, tls: Listener(bound, key, False))
    authority = Authority(tmp_path / "ours")
    front = make_front(access=Access(tls=authority.issue("127.0.0.1")))
    front.connect(tls=moe_cluster.Tls(authority.file)).forward(1, rows(1))
    assert front.traffic()["relayed_tokens"] == 1
    assert "would not be encrypted" in caplog.text
