"""Rows that enter at several hosts, and a model whose layers are spread over several services."""

import random

import numpy as np
import pytest

import moe_cluster
from moe_cluster.serving.frontend.server import Ports
from tests.service import wait_until
from tests.serving.conftest import ONCE, hold, rows


def test_calls_are_spread_over_the_hosts_and_a_large_one_is_cut_across_them(make_front):
    front = make_front(hosts=4)
    for _ in range(4):
        front.client.forward(1, rows(1))
    assert sorted(step.rank for step in front.replica.steps) == [0, 1, 2, 3]
    np.testing.assert_array_equal(front.client.forward(3, rows(127)), rows(127) + 3)
    assert sorted(step.tokens for step in front.replica.steps[4:]) == [31, 32, 32, 32]


@pytest.mark.parametrize("token", [0, 1444, 6999])
def test_a_bad_value_is_named_by_its_place_in_the_whole_request(make_front, token):
    (x := rows(7000))[token, 0] = np.nan
    with pytest.raises(moe_cluster.InvalidArgumentError, match=f"for token {token}$"):
        make_front(hosts=4).client.forward(1, x)


def test_relayed_rows_share_a_step_with_those_that_came_straight(front):
    hold(front)
    futures = [front.connect(transport=way).submit(3, rows(2)) for way in ("grpc", "direct", "direct")]
    wait_until(lambda: front.traffic()["queued_tokens"] == 6)
    front.replica.open.set()
    assert [len(future.result()) for future in futures] == [2, 2, 2]
    assert [step.tokens for step in front.replica.steps] == [1, 6]


def test_every_answer_is_right_through_a_deep_tree_of_hosts(make_front):
    front, rng = make_front(hosts=23), random.Random(0)
    clients = [front.connect() for _ in range(3)]
    asked = [(rng.choice([1, 3]), rows(rng.choice([1, 1, 5, 40, 400]), seed)) for seed in range(150)]
    futures = [rng.choice(clients).submit(layer, x) for layer, x in asked]
    for future in futures[::7]:
        future.cancel()
    for (layer, x), future in zip(asked, futures, strict=True):
        if not future.cancelled():
            np.testing.assert_array_equal(future.result(), x + layer)
    assert {step.rank for step in front.replica.steps} == set(range(23))
    assert all(step.bucket * 3 % 16 == 0 for step in front.replica.steps)
    wait_until(lambda: front.traffic()["queued_tokens"] == front.traffic()["queued_bytes"] == 0, 20)


def test_rows_at_a_frozen_host_go_to_another_replica_once_it_is_silent(make_front):
    front = make_front(2)
    front.replica.open.clear()
    futures = [front.client.submit(1, rows(2)) for _ in range(2)]
    wait_until(lambda: front.replica.steps)

    async def fall_silent():
        front.replica.link.silent = True
        await front.server.refresh()

    front.run(fall_silent())
    later = [front.client.submit(3, rows(1)) for _ in range(4)]
    assert [len(future.result(20)) for future in later] == [1] * 4
    assert [len(future.result(20)) for future in futures] == [2, 2]


def test_each_call_goes_to_a_service_that_has_its_layer(make_front, call):
    fronts = make_front(layers=(1, 2)), make_front(layers=(2, 5))
    addresses = [front.address for front in fronts]
    for layer in (5, 1, 2):
        np.testing.assert_array_equal(call(addresses)(layer, rows(2)), rows(2) + layer)
    with moe_cluster.Client(addresses) as client:
        assert [info.layer for info in client.describe().layers] == [1, 2, 5]
    with pytest.raises(moe_cluster.InvalidArgumentError, match=r"one of \[1, 2, 5\], got 3"):
        call(addresses)(3, rows(1))
    fronts[1].stop()
    with pytest.raises(moe_cluster.UnavailableError, match="no address that answers has layer 5"):
        call(addresses, retries=False)(5, rows(1))


def test_services_of_different_models_are_refused_by_name(make_front, call):
    ours, other = make_front(layers=(1,)), make_front(layers=(2,), weights={"samples": b"othr"})
    with pytest.raises(
        moe_cluster.ConfigError, match=f"{ours.address} serves tiny and {other.address}.*checkpoints differ"
    ):
        call([ours.address, other.address])(1, rows(1))
    assert ours.replica.steps == []


@ONCE
@pytest.mark.parametrize("pin", [False, True])
def test_an_address_that_was_down_at_first_is_refused_if_it_has_another_model(make_front, pin):
    ours, absent = make_front(layers=(1,)), make_front(layers=(2,))
    absent.stop()
    with moe_cluster.Client([ours.address, absent.address], pin=pin, timeout=10) as client:
        client.forward(1, rows(1))
        make_front(
            ports=Ports(port=int(absent.address.split(":")[1])), layers=(2,), weights={"samples": b"othr", "shift": 10}
        )
        with pytest.raises(moe_cluster.ConfigError):
            client.forward(2, rows(1))


@ONCE
def test_blocking_calls_that_are_cut_take_the_addresses_in_turn(make_front):
    fronts = make_front(hosts=2), make_front(hosts=2)
    with moe_cluster.Client([front.address for front in fronts]) as client:
        for _ in range(20):
            client.forward(1, rows(100))
    tokens = [sum(step.tokens for step in front.replica.steps) for front in fronts]
    assert min(tokens) >= 500, tokens


@pytest.mark.parametrize(("replicas", "tokens"), [(1, 90), (1, 60), (2, 1), (2, 60)])
def test_blocking_calls_load_every_host_alike(make_front, replicas, tokens):
    front = make_front(replicas, hosts=4)
    for _ in range(40):
        front.client.forward(1, rows(tokens))
    by_host = [
        sum(step.tokens for step in one.steps if step.rank == rank) for one in front.replicas for rank in range(4)
    ]
    assert by_host == [40 * tokens // (4 * replicas)] * 4 * replicas


PASSES = {
    "one": [0, 1, 2, 3, 4, 5],
    "two micro-batches in step": [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5],
    "two staggered": [0, 5, 1, 0, 2, 1, 3, 2, 4, 3, 5, 4],
    "three, far apart": [0, 2, 4, 1, 3, 5, 2, 4, 0, 3, 5, 1, 4, 0, 2, 5, 1, 3],
}


@pytest.mark.parametrize("layers", PASSES)
def test_an_engine_stays_with_its_replica_whatever_else_it_asks(make_front, layers):
    front = make_front(2, layers=range(6))
    for _ in range(4):
        before = [len(replica.steps) for replica in front.replicas]
        for layer in PASSES[layers] * 2:
            front.client.forward(layer, rows(1))
            front.client.status()
        served = sorted(len(replica.steps) - count for replica, count in zip(front.replicas, before, strict=True))
    assert served == [0, 2 * len(PASSES[layers])]
    assert min(len(replica.steps) for replica in front.replicas) <= 3


def test_calls_for_any_layers_in_no_order_take_the_replicas_in_turn(make_front):
    front, rng = make_front(2, layers=range(24)), random.Random(0)
    for _ in range(200):
        front.client.forward(rng.randrange(24), rows(1))
    assert min(len(replica.steps) for replica in front.replicas) > 70


def test_a_bad_row_fails_its_own_request_and_no_other_in_its_step(front):
    hold(front)
    (x := rows(5))[3, 7] = np.inf
    futures = [front.connect().submit(3, own) for own in (rows(2), x, rows(4))]
    wait_until(lambda: front.traffic()["queued_tokens"] == 11)
    front.replica.open.set()
    assert "x: expected finite values, got inf for token 3" in str(futures[1].exception())
    for future, tokens in ((futures[0], 2), (futures[2], 4)):
        np.testing.assert_array_equal(future.result(), rows(tokens) + 3)
    assert [step.tokens for step in front.replica.steps] == [1, 11]
