"""One client's excess is refused by name, and costs the others nothing."""

import dataclasses
import itertools
import queue
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import moe_cluster
from moe_cluster.serving.sessions import RelaySession
from moe_cluster.wire.moe_pb2_grpc import MoeClusterStub
from tests.service import wait_until
from tests.serving.conftest import LIMITS, hold, request, rows


def test_a_greedy_client_gets_half_the_queue_and_another_is_served_after_one_of_its_steps(front):
    hold(front)
    with grpc.insecure_channel(front.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        replies = MoeClusterStub(channel).ForwardStream(request(id, 3, rows(3000)) for id in range(6))
        assert re.search(r"its share.*max_queued_bytes", next(replies).error.message)
        future = front.connect().submit(1, rows(3000))
        wait_until(lambda: front.traffic()["queued_tokens"] > 17000)
        front.replica.open.set()
        assert len(future.result()) == 3000
        assert [reply.y.shape[0] for reply in replies] == [3000] * 5

    assert [step.layer for step in front.replica.steps[2:10]] == [3, 1] * 4
    wait_until(lambda: front.traffic()["queued_bytes"] == 0)


@pytest.mark.parametrize(("count", "tokens"), [(8000, 1), (20, 3000)])
def test_our_client_holds_back_what_is_past_its_limits_and_all_is_answered(front, count, tokens):
    hold(front)
    client, x = front.connect(retries=False), rows(tokens)
    futures = [client.submit(3, x) for _ in range(count)]
    time.sleep(0.3)
    front.replica.open.set()
    assert all(np.array_equal(future.result(), x + 3) for future in futures)
    assert [outcome["code"] for outcome in front.traffic()["outcomes"]] == ["OK"]


def test_clients_that_fill_the_queue_between_them_wait_for_room(front):
    hold(front)
    clients = [front.connect() for _ in range(12)]
    with ThreadPoolExecutor(12) as pool:
        futures = [client.submit(3, rows(3000)) for client in clients for _ in range(2)]
        futures += [pool.submit(client.forward, 3, rows(3000)) for client in clients]
        wait_until(lambda: front.traffic()["outcomes"])
        front.replica.open.set()
        assert [len(future.result()) for future in futures] == [3000] * 36


def test_a_request_that_is_held_back_keeps_its_deadline_and_can_be_cancelled(front):
    hold(front)
    futures = [front.client.submit(3, rows(3000)) for _ in range(6)]
    assert isinstance(front.client.submit(3, rows(3000), timeout=0.2).exception(), moe_cluster.DeadlineExceededError)
    futures.pop().cancel()
    front.replica.open.set()
    assert [len(future.result()) for future in futures] == [3000] * 5
    assert front.traffic()["requests"] == 6


def test_many_clients_cannot_pass_the_queues_limit(front):
    front.set_ready(False)
    clients = [front.connect(retries=False) for _ in range(11)]
    futures = [client.submit(1, rows(3000)) for client in clients]
    (refused,) = wait_until(lambda: [future for future in futures if future.done()])
    assert "the queue is full (max_queued_bytes" in str(refused.exception())
    assert front.traffic()["queued_bytes"] <= LIMITS.max_queued_bytes
    for client in clients:
        client.close()
    wait_until(lambda: front.traffic()["queued_bytes"] == front.traffic()["queued_tokens"] == 0)


def test_calls_and_streams_are_limited_for_each_client(make_front, call):
    front = make_front(limits=dataclasses.replace(LIMITS, max_client_requests=3, max_client_streams=2))
    front.replica.open.clear()
    with grpc.insecure_channel(front.address) as channel:
        stub, outbox = MoeClusterStub(channel), queue.SimpleQueue()
        held = [stub.Forward.future(request(0, 1, rows(1))) for _ in range(3)]
        wait_until(lambda: front.traffic()["requests"] == 3)
        with pytest.raises(grpc.RpcError, match="max_client_requests"):
            stub.Forward(request(0, 1, rows(1)))
        streams = [stub.ForwardStream(iter(outbox.get, None)) for _ in range(2)]
        assert [stream.initial_metadata() for stream in streams] == [(), ()]
        with pytest.raises(grpc.RpcError, match="max_client_streams"):
            next(stub.ForwardStream(iter([])))
        front.replica.open.set()
        assert len(call(front.address)(1, rows(2))) == 2
        assert all(future.result().HasField("y") for future in held)
        for _ in streams:
            outbox.put(None)


def test_a_client_that_stops_reading_is_not_read_and_holds_no_more_than_its_share(front):
    sent = []

    def endless():
        while True:
            sent.append(None)
            yield request(len(sent), 1, rows(1000))

    with grpc.insecure_channel(front.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        stream = MoeClusterStub(channel).ForwardStream(endless())

        def stalled():
            before = len(sent)
            time.sleep(0.5)
            return before == len(sent) > 1024

        wait_until(stalled, 60)
        assert 0 < front.traffic()["queued_bytes"] < 0.55 * LIMITS.max_queued_bytes
        np.testing.assert_array_equal(front.client.forward(3, rows(2000)), rows(2000) + 3)
        stream.cancel()
    wait_until(lambda: front.traffic()["queued_bytes"] == 0)


@pytest.mark.parametrize(("expires", "order"), [(False, [10, 20]), (True, [20, 10])])
def test_once_a_clients_request_expires_in_the_queue_its_latest_deadlines_go_first(front, expires, order):
    """The deadlines are far apart, since a host dates them from each arrival. Replies may overtake each other."""
    hold(front)
    futures = []
    for tokens in (10, 20):
        futures.append(front.client.submit(3, np.full_like(rows(tokens), tokens), timeout=3 * tokens))
        wait_until(lambda: front.traffic()["queued_tokens"] == 20 * len(futures) - 10)
    if expires:
        with pytest.raises(moe_cluster.DeadlineExceededError):
            front.client.submit(3, rows(1), timeout=2).result()
        wait_until(lambda: front.traffic()["queued_tokens"] == 30)
    stepped = []
    front.replica.failure = lambda step, x: stepped.extend(x[:, 0] if step.layer == 3 else ())
    front.replica.open.set()
    assert [len(future.result()) for future in futures] == [10, 20]
    assert list(dict.fromkeys(stepped)) == order


@pytest.mark.parametrize("tokens", [128, 3000], ids=["on the host", "in the client"])
def test_a_patient_request_is_answered_while_its_client_overloads_with_short_deadlines(front, tokens):
    front.replica.failure = lambda *_: time.sleep(0.01)
    x, patient, began = rows(tokens), None, time.monotonic()
    while not (patient and patient.done()):
        assert time.monotonic() < began + 20
        front.client.submit(3, x, timeout=0.2)
        if patient is None and time.monotonic() > began + 0.6:
            patient = front.client.submit(3, x, timeout=60)
        time.sleep(0.003)
    np.testing.assert_array_equal(patient.result(), x + 3)


def test_outcomes_and_latencies_are_counted(front, call):
    forward = call(front.address)
    forward(1, rows(300))
    with pytest.raises(moe_cluster.InvalidArgumentError):
        forward(1, rows(1)[:, 1:])
    traffic = front.traffic()
    assert traffic["outcomes"] == [{"code": "INVALID_ARGUMENT", "count": 1}, {"code": "OK", "count": 1}]
    assert [sum(traffic[f"{name}_seconds"]["counts"]) for name in ("queue", "step", "total")] == [1, 3, 1]


def test_grpc_streams_that_never_read_their_replies_lose_their_room(front):
    options, closing = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)], queue.SimpleQueue()
    channels = [grpc.insecure_channel(front.address, options) for _ in range(8)]
    streams = []
    hold(front)  # Otherwise the first streams could stall and lose their room before the last have filled the queue.
    for channel in channels:
        sent = itertools.chain((request(id, 1, rows(1000)) for id in range(20)), iter(closing.get, None))
        streams.append(MoeClusterStub(channel).ForwardStream(sent))
    wait_until(lambda: front.traffic()["queued_bytes"] > 0.8 * LIMITS.max_queued_bytes, 20)
    front.replica.open.set()
    wait_until(lambda: front.traffic()["queued_tokens"] == 0, 20)
    time.sleep(1.5)
    np.testing.assert_array_equal(front.connect(retries=False).forward(3, rows(3000)), rows(3000) + 3)
    for channel in channels:
        closing.put(None)
        channel.close()
    wait_until(lambda: front.traffic()["queued_bytes"] == 0, 20)


def test_rows_past_the_queue_are_split_by_our_client_and_refused_as_too_large_otherwise(make_front, call):
    limits = dataclasses.replace(LIMITS, max_queued_bytes=1 << 17, max_request_tokens=65536)
    front, x = make_front(limits=limits), np.ones((3000, 16), np.float32)
    np.testing.assert_array_equal(call(front.address, retries=False)(1, x), x + 1)
    with grpc.insecure_channel(front.address) as channel, pytest.raises(grpc.RpcError, match="too large"):
        MoeClusterStub(channel).Forward(request(0, 1, x))


def test_a_row_that_no_request_can_hold_is_refused_at_once(front, call):
    with pytest.raises(moe_cluster.ResourceExhaustedError):
        call(front.address, timeout=3000)(1, np.ones((1, 1 << 17), np.float32))


@pytest.mark.parametrize("transport", ["grpc"])
def test_expired_rows_do_not_pile_up_behind_a_frozen_host(make_front, monkeypatch):
    front, x, thawed = make_front(), rows(3000), threading.Event()
    front.client.forward(1, rows(1))
    monkeypatch.setattr(RelaySession, "admits", lambda *_: thawed.wait(60))
    connection = front.replica.link.hosts[0].rows.connection
    try:
        while connection.stalled_seconds(time.monotonic()) < 1.5:
            with pytest.raises(moe_cluster.DeadlineExceededError):
                front.client.forward(1, x, timeout=0.02)
        assert sum(map(len, list(connection._unsent))) <= front.description.limits.max_queued_bytes
    finally:
        thawed.set()
