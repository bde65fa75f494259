"""Lost steps, restarts, drains and absent servers, as a client meets them."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import moe_cluster
from moe_cluster.serving.frontend.server import Ports
from tests.service import wait_until
from tests.serving.conftest import hold, rows


def health(address):
    """The names that are serving."""
    with grpc.insecure_channel(address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        names = ("liveness", "readiness", "", "moe_cluster.v1.MoeCluster")
        serving = health_pb2.HealthCheckResponse.SERVING
        return [name for name in names if check(health_pb2.HealthCheckRequest(service=name)).status == serving]


def dies(replica):
    replica.failure = lambda *_: RuntimeError("host 1 died")


@pytest.mark.parametrize("transport", ["grpc"])
def test_work_goes_to_the_least_loaded_replica(make_front):
    front = make_front(2)
    blocker = hold(front)
    for seed in range(5):
        np.testing.assert_array_equal(front.client.forward(3, rows(2, seed)), rows(2, seed) + 3)
    assert ([len(replica.steps) for replica in front.replicas], blocker.done()) == ([1, 5], False)


def test_a_long_request_is_whole_though_its_first_part_finishes_last(make_front):
    front = make_front(2)
    front.replica.open.clear()
    future = front.client.submit(1, rows(300))
    wait_until(lambda: front.traffic()["steps"])
    front.replica.open.set()
    np.testing.assert_array_equal(future.result(), rows(300) + 1)
    assert all(replica.steps for replica in front.replicas)


def test_a_full_step_is_sent_while_the_one_before_it_runs_and_a_part_filled_one_waits(front):
    hold(front)
    futures = [front.client.submit(3, rows(100))]
    wait_until(lambda: front.traffic()["queued_tokens"] == 100)
    futures.append(front.client.submit(3, rows(200)))
    wait_until(lambda: front.traffic()["queued_tokens"] == 172)
    wait_until(lambda: len(front.replica.steps) > 1)
    assert [step.tokens for step in front.replica.steps] == [1, 128]


def test_a_lost_step_is_rerun_on_another_replica(make_front, call):
    front = make_front(2)
    dies(front.replica)
    np.testing.assert_array_equal(call(front.address, retries=False)(1, rows(300)), rows(300) + 1)
    assert front.traffic()["rerun_steps"] in (1, 2)  # A client may hear of the loss before the front-end does.
    assert front.replica.steps


def test_with_one_replica_a_request_waits_for_the_restart_within_its_deadline(front):
    dies(front.replica)
    patient = front.client.submit(1, rows(3))
    wait_until(lambda: not front.replica.ready)
    with pytest.raises(moe_cluster.DeadlineExceededError):
        front.client.forward(1, rows(1), timeout=0.2)
    front.replica.failure = lambda *_: None
    front.set_ready(True)
    np.testing.assert_array_equal(patient.result(), rows(3) + 1)


def test_a_request_that_keeps_killing_gangs_is_failed_and_its_neighbours_are_not(front):
    def failure(step, x):
        time.sleep(0.3)  # for the front-end to hear that the step has begun
        return RuntimeError("host 0 died") if (x == 13).any() else None

    front.replica.failure = failure
    front.replica.restarts_itself = True
    hold(front)
    futures = [front.client.submit(3, x) for x in (rows(1), np.full((2, 16), 13, np.float32), rows(4))]
    wait_until(lambda: front.traffic()["requests"] == 4)
    front.replica.open.set()

    with pytest.raises(moe_cluster.InternalError, match=r"lost its hosts 3 times"):
        futures[1].result()
    np.testing.assert_array_equal(futures[2].result(), rows(4) + 3)
    assert len(futures[0].result()) == 1
    assert front.replica.generation <= 4


def test_a_request_that_was_only_waiting_when_hosts_were_lost_is_not_blamed(front):
    front.replica.open.clear()
    front.set_ready(False)
    others = [front.connect().submit(1, rows(1)) for _ in range(2)]
    wait_until(lambda: front.traffic()["requests"] == 2)
    innocent = front.client.submit(3, rows(2))
    for losses in range(1, 5):
        wait_until(lambda: front.traffic()["requests"] == 3)
        front.set_ready(True)
        wait_until(lambda: len(front.replica.steps) == losses)  # noqa: B023
        front.set_ready(False)
    front.replica.open.set()
    front.set_ready(True)
    np.testing.assert_array_equal(innocent.result(), rows(2) + 3)
    assert all(isinstance(other.exception(), moe_cluster.InternalError) for other in others)


def test_liveness_ignores_the_hosts_and_readiness_needs_one_replica(make_front):
    front = make_front(2, Ports(health_port=0))
    for address in (front.address, front.server.health_address):
        front.set_ready(False, 0)
        assert len(health(address)) == 4
        front.set_ready(False, 1)
        assert health(address) == ["liveness"]
        front.set_ready(True, 1)
    with moe_cluster.Client(front.server.health_address) as client, pytest.raises(moe_cluster.Error, match="UNIMPL"):
        client.status()


def test_a_drain_finishes_accepted_requests_and_turns_new_ones_away(front, call):
    streamed = hold(front)
    with ThreadPoolExecutor() as pool:
        unary = pool.submit(front.client.forward, 3, rows(2))
        wait_until(lambda: front.traffic()["requests"] == 2)
        drain = asyncio.run_coroutine_threadsafe(front.server.drain(60), front.loop)
        wait_until(lambda: front.client.status()["draining"])
        with pytest.raises(moe_cluster.UnavailableError, match="stopping"):
            call(front.address, retries=False)(1, rows(1))
        assert (health(front.address), drain.done()) == (["liveness"], False)
        front.replica.open.set()
        drain.result(timeout=20)
        front.stop()
        assert [len(streamed.result()), len(unary.result())] == [1, 2]


def test_a_drain_is_bounded(front, caplog):
    hold(front)
    front.run(front.server.drain(0.05))
    assert "still unanswered" in caplog.text


@pytest.mark.parametrize("fault", ["stopped", "draining", "restarting"])
def test_a_client_with_two_addresses_uses_the_one_that_works(make_front, call, fault):
    bad, good = make_front(), make_front()
    if fault == "restarting":
        bad.set_ready(False)
    else:
        bad.stop() if fault == "stopped" else bad.run(bad.server.drain(1))
    for seed in range(6):  # each client begins at either
        y = call([bad.address, good.address], timeout=20)(1, rows(700, seed))
        np.testing.assert_array_equal(y, rows(700, seed) + 1)


def test_a_request_leaves_a_server_whose_hosts_die_under_it(make_front):
    bad, good = make_front(), make_front()
    dies(bad.replica)
    with moe_cluster.Client(f"{bad.address}, {good.address}", timeout=20, transport=good.transport) as client:
        assert [len(client.forward(1, rows(2))) for _ in range(2)] == [2, 2]
    assert (len(bad.replica.steps), len(good.replica.steps)) == (1, 2)


def test_a_call_in_flight_outlives_its_server(make_front, call):
    old = make_front()
    old.replica.open.clear()
    with ThreadPoolExecutor() as pool:
        future = pool.submit(call(old.address.replace("127.0.0.1", "dns:///localhost"), timeout=60), 3, rows(900))
        wait_until(lambda: old.replica.steps)
        old.stop()
        make_front(ports=Ports(port=int(old.address.split(":")[1])))
        np.testing.assert_array_equal(future.result(), rows(900) + 3)


def test_a_retry_sends_the_rows_as_they_were_when_submitted(make_front):
    old = make_front()
    old.stop()
    future = old.client.submit(1, x := rows(900))
    x[:] = 0
    make_front(ports=Ports(port=int(old.address.split(":")[1])))
    np.testing.assert_array_equal(future.result(), rows(900) + 1)


def test_closing_a_client_ends_its_retries(front):
    front.stop()
    future = front.client.submit(1, rows(1))
    threading.Timer(0.2, front.client.close).start()
    with pytest.raises(moe_cluster.CancelledError):
        front.client.forward(1, rows(1))
    assert isinstance(future.exception(timeout=20), moe_cluster.CancelledError)


def test_an_innocent_request_of_several_steps_is_not_blamed(make_front):
    front = make_front()
    front.replica.restarts_itself = True

    def failure(step, x):
        poisoned = (x == 777).any()
        time.sleep(0.3 if poisoned else 0.02)
        return RuntimeError("poison") if poisoned else None

    front.replica.failure = failure
    front.replica.open.clear()
    innocent = front.client.submit(1, rows(2000))
    wait_until(lambda: front.replica.steps)
    poison = front.connect().submit(3, np.full((1, 16), 777, np.float32))
    time.sleep(0.3)
    front.replica.open.set()
    assert isinstance(poison.exception(20), moe_cluster.InternalError)
    np.testing.assert_array_equal(innocent.result(20), rows(2000) + 1)


def test_a_call_after_a_failed_status_is_tried_afresh(make_front):
    old = make_front()
    client = old.connect(retries=False)
    client.forward(1, rows(1))
    old.stop()
    for _ in range(3):
        with pytest.raises(moe_cluster.UnavailableError):
            client.status()
    make_front(ports=Ports(port=int(old.address.split(":")[1])))
    np.testing.assert_array_equal(client.forward(1, rows(1)), rows(1) + 1)


@pytest.mark.parametrize("transport", ["direct"])
def test_a_failed_status_leaves_the_direct_connections_in_use(front):
    client = front.connect(retries=False)
    client.forward(1, rows(1))
    front.run(front.server._grpc[0].stop(0))
    with pytest.raises(moe_cluster.UnavailableError):
        client.status()
    np.testing.assert_array_equal(client.forward(1, rows(1)), rows(1) + 1)
