import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe_cluster
from moe_cluster.planning.buckets import bucket_for, bucket_ladder
from moe_cluster.spec import MeshShape
from tests.service import wait_until
from tests.serving.conftest import hold, rows


def release(front, requests):
    wait_until(lambda: front.traffic()["requests"] == requests + 1)
    front.replica.open.set()


def steps_after_hold(front):
    return [(step.layer, step.source, step.tokens) for step in front.replica.steps[1:]]


@given(top_k=st.integers(1, 20), shards=st.integers(1, 64), expert=st.integers(1, 4), most=st.integers(1, 20000))
def test_every_bucket_makes_pairs_a_multiple_of_16_and_shards_evenly(top_k, shards, expert, most):
    ladder = bucket_ladder(top_k, MeshShape(attn_dp=shards, expert=expert), most)
    assert all(bucket * top_k % 16 == 0 and bucket % (shards * expert) == 0 for bucket in ladder)
    assert list(ladder) == sorted(set(ladder))
    assert bucket_for(most, ladder) == ladder[-1]
    assert len(ladder) <= 13


def test_a_lone_request_runs_while_another_client_sits_idle(front):
    with front.connect() as idle:
        idle.submit(1, rows(0)).result()  # its stream stays open
        np.testing.assert_array_equal(front.client.forward(3, rows(1)), rows(1) + 3)
    assert [(step.bucket, step.tokens) for step in front.replica.steps] == [(16, 1)]


def test_requests_of_one_layer_and_source_merge_across_clients(front):
    hold(front)
    clients = [front.connect() for _ in range(4)]
    futures = [client.submit(3, rows(n + 1, seed=n)) for n, client in enumerate(clients)]
    others = [clients[0].submit(1, rows(2)), clients[1].submit(3, rows(5), router_logits=np.zeros((5, 8)))]
    release(front, requests=6)

    for n, future in enumerate(futures):
        np.testing.assert_array_equal(future.result(), rows(n + 1, seed=n) + 3)
    assert [len(future.result()) for future in others] == [2, 5]
    assert sorted(steps_after_hold(front)) == [(1, "router", 2), (3, "logits", 5), (3, "router", 10)]
    for client in clients:
        client.close()


@pytest.mark.parametrize(("tokens", "steps"), [(0, []), (128, [128]), (129, [128, 1])])
def test_a_request_larger_than_a_step_is_split(front, tokens, steps):
    np.testing.assert_array_equal(front.client.forward(1, rows(tokens)), rows(tokens) + 1)
    assert [step.tokens for step in front.replica.steps] == steps


def test_a_long_prompt_starves_neither_another_layer_nor_its_own(front):
    hold(front)
    futures = [front.client.submit(1, rows(400)), front.client.submit(3, rows(2)), front.client.submit(1, rows(1, 5))]
    finished = []
    for future in futures:
        future.add_done_callback(lambda done: finished.append(len(done.result())))
    release(front, requests=3)

    wait_until(lambda: len(finished) == 3)
    assert finished == [2, 1, 400]
    np.testing.assert_array_equal(futures[0].result(), rows(400) + 1)


def test_expired_and_cancelled_requests_never_reach_a_step(front):
    hold(front)
    cancelled, kept = front.client.submit(3, rows(2)), front.client.submit(3, rows(1))
    cancelled.cancel()
    with pytest.raises(moe_cluster.DeadlineExceededError):
        front.client.submit(3, rows(4), timeout=0.5).result()
    with pytest.raises(moe_cluster.DeadlineExceededError):
        front.client.forward(3, rows(8), timeout=0.5)
    wait_until(lambda: front.traffic()["queued_tokens"] == 1)
    front.replica.open.set()

    assert len(kept.result()) == 1
    assert steps_after_hold(front) == [(3, "router", 1)]


def test_a_client_that_goes_away_takes_its_requests_along(front):
    hold(front)
    before = front.traffic()["queued_bytes"]
    with front.connect() as leaving:
        abandoned = leaving.submit(3, rows(9))
        wait_until(lambda: front.traffic()["queued_bytes"] > before)
    wait_until(lambda: front.traffic()["queued_bytes"] == before)
    assert isinstance(abandoned.exception(), moe_cluster.CancelledError)


def test_without_batching_no_step_is_shared(make_front):
    front = make_front(hosts=2, batching=False)
    futures = [front.client.submit(3, rows(tokens)) for tokens in range(1, 9)]
    assert [len(future.result()) for future in futures] == list(range(1, 9))
    wait_until(lambda: front.traffic()["steps"] == 8)  # Rank 0 counts a step, which rank 1 may answer first.
