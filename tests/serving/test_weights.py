"""Which weights answered: digests, pins and passes. Weights with a `shift` add that much more to each row."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import grpc
import numpy as np
import pytest

import moe_cluster
from moe_cluster import WeightsChangedError
from moe_cluster.serving.frontend.server import Ports
from moe_cluster.wire.messages import read_message
from moe_cluster.wire.moe_pb2_grpc import MoeClusterStub
from moe_cluster.wire.passes import Passes
from tests.service import wait_until
from tests.serving.conftest import LIMITS, ONCE, hold, request, rows
from tests.serving.hosts import Weights

LAYERS = 1, 2, 3, 4
OLD, NEW = (Weights.of([1], shift).read().digest(1) for shift in (0, 10))


def offer(*fronts, name="new", shift=10, **options):
    for front in fronts:
        front.updates[name] = Weights.of(front.weights.specs, shift, name, **options)
    return name


def shift_of(client, layer, tokens=1):
    """Of the weights that answer. They must be one version's for all rows."""
    (shift,) = np.unique((client.forward(layer, rows(tokens)) - rows(tokens)).round() - layer)
    return int(shift)


@contextmanager
def running(*loops):
    """Calls each again and again, on a thread of its own. Yields a list that gets their results."""
    stop, results = threading.Event(), []

    def repeat(loop):
        while not stop.is_set():
            results.append(loop())

    with ThreadPoolExecutor(len(loops)) as pool:
        futures = [pool.submit(repeat, loop) for loop in loops]
        try:
            wait_until(lambda: len(results) > len(loops) or any(future.done() for future in futures))
            yield results
        finally:
            stop.set()
        for future in futures:
            future.result()


def flip(updater, fronts, results, times=4):
    for shift in (10, 0) * (times // 2):
        updater.update(offer(*fronts, shift=shift))
        wait_until(lambda shift=shift: {shift} in results[-20:], 20)


def test_a_reply_says_its_times_and_its_weights(front, call):
    receipts = []
    for tokens in (300, 0):
        call(front.address)(1, rows(tokens), on_reply=receipts.append)
    assert [receipt.weights_digest for receipt in receipts] == [OLD, OLD]
    assert min(receipts[0].queue_seconds, receipts[0].compute_seconds) > 0


def test_a_plain_client_warns_at_every_change_also_a_change_back(front, caplog):
    assert shift_of(front.client, 1) == 0
    for changes, shift in enumerate((10, 0, 10), start=1):
        front.client.update(offer(front, shift=shift))
        assert [shift_of(front.client, layer) for layer in (1, 3)] == [shift] * 2
        assert caplog.text.count(f"the model at {front.address} has changed") == changes


def test_a_pinned_client_refuses_until_it_is_pinned_again(front):
    (pinned := front.connect(pin=True)).forward(1, rows(1))
    front.client.update(offer(front))
    for layer, tokens in ((1, 2), (3, 2), (3, 0)):
        with pytest.raises(WeightsChangedError, match=f"{NEW}, not the pinned '{OLD}'"):
            pinned.forward(layer, rows(tokens))
    assert pinned.pin().model_digest == pinned.pinned_digest == front.client.status()["model_digest"]
    assert shift_of(pinned, 3) == 10


def test_a_pinned_client_refuses_another_model_on_the_same_port(make_front):
    old = make_front()
    (pinned := old.connect(pin=True)).forward(1, rows(1))
    old.stop()
    make_front(ports=Ports(port=int(old.address.split(":")[1])), weights={"shift": 10})
    with pytest.raises(WeightsChangedError):
        pinned.forward(1, rows(1))


@pytest.mark.parametrize("hosts", [1, 3])
@pytest.mark.parametrize("tokens", [700, 7000])
def test_an_answer_of_several_steps_is_never_a_mix(make_front, hosts, tokens):
    front = make_front(hosts=hosts)
    with running(lambda: {shift_of(front.client, 3, tokens)}) as results:
        flip(front.client, [front], results, times=2)


@pytest.mark.parametrize(("replicas", "hosts"), [(1, 1), (2, 3)])
def test_no_pass_fails_or_mixes_versions_while_updates_come(make_front, replicas, hosts):
    front = make_front(replicas, hosts=hosts, layers=LAYERS)
    shared, futures = front.connect(retries=False), front.connect(retries=False)

    def blocking():
        return {shift_of(shared, layer) for layer in LAYERS}

    def with_futures():
        answers = ((futures.submit(layer, rows(1)).result(), layer) for layer in LAYERS)
        return {round(float((y - rows(1))[0, 0])) - layer for y, layer in answers}

    def in_chunks():
        return {shift_of(shared, layer) for layer in LAYERS for _ in range(3)}

    with running(blocking, blocking, with_futures, in_chunks) as results:
        flip(front.client, [front], results)
    assert all(len(shifts) == 1 for shifts in results)


@ONCE
def test_nor_does_one_of_asyncio_or_of_plain_grpc(make_front):
    front = make_front(hosts=2, layers=LAYERS)

    async def passes():
        async def one(client):  # Each call is a task of its own.
            answers = [await asyncio.create_task(client.forward(layer, rows(1))) - layer for layer in LAYERS]
            return {round(float((y - rows(1))[0, 0])) for y in answers}

        async with moe_cluster.AsyncClient(front.address) as client:
            return [shifts for _ in range(20) for shifts in await asyncio.gather(one(client), one(client))]

    def asynchronous():
        return max(asyncio.run(passes()), key=len)

    with grpc.insecure_channel(front.address) as channel:

        def plain():
            replies = {n: MoeClusterStub(channel).Forward(request(0, n, rows(1))) for n in LAYERS}
            ys = {n: read_message(type(r), r.SerializeToString()).tensor("y") for n, r in replies.items()}
            return {round(float((y - rows(1))[0, 0])) - layer for layer, y in ys.items()}

        with running(asynchronous, plain) as results:
            flip(front.client, [front], results)
    assert all(len(shifts) == 1 for shifts in results)


@ONCE
@pytest.mark.parametrize("split", [[(1, 2), (3, 4)], [LAYERS, LAYERS]], ids=["by layers", "the same layers"])
def test_nor_does_one_through_a_pool(make_front, split):
    fronts = [make_front(layers=layers) for layers in split]
    addresses = [front.address for front in fronts]
    with moe_cluster.Client(addresses, retries=False) as client, moe_cluster.Client(addresses) as updater:
        with running(*[lambda: {shift_of(client, layer) for layer in LAYERS}] * 2) as results:
            flip(updater, fronts, results)
        assert all(len(shifts) == 1 for shifts in results)


@ONCE
def test_calls_for_random_layers_never_fail_for_an_update(make_front):
    front, rng = make_front(layers=LAYERS), np.random.default_rng(0)
    with running(*[lambda: {shift_of(front.client, int(rng.choice(LAYERS)))}] * 3) as results:
        flip(front.connect(), [front], results)


def test_a_call_that_waited_out_a_commit_shows_that_older_passes_were_given_up():
    passes, waiting, other = Passes([1, 2, 3]), threading.Thread(), threading.Thread()

    def answer(call, version):
        call.require_one_version("", version, {})
        passes.leave(call, answered=True)

    held, given_up = passes.enter(1, waiting), passes.enter(2, other)
    answer(given_up, version=7)
    given_up.answered_at -= 2
    answer(held, version=8)
    assert passes.enter(3, waiting).earlier is held


def test_a_commit_waits_for_a_pass_under_way_and_new_passes_wait_for_it(front):
    late = front.connect()
    late.describe()
    assert shift_of(front.client, 1) == 0
    with ThreadPoolExecutor() as pool:
        update = pool.submit(front.connect().update, offer(front))
        while not (front.client.describe().updating or update.done()):
            time.sleep(0.002)
        time.sleep(0.05)
        waiting = pool.submit(shift_of, late, 1)
        time.sleep(0.05)
        assert shift_of(front.client, 3) == 0
        assert waiting.result() == 10


@pytest.mark.parametrize("way", ["forward", "submit", "another thread"])
def test_a_pass_that_is_too_slow_raises_and_the_next_is_answered(front, way):
    def forward(layer):
        if way == "another thread":
            with ThreadPoolExecutor() as pool:
                return pool.submit(front.client.forward, layer, rows(1)).result()
        return (
            front.client.forward(layer, rows(1)) if way == "forward" else front.client.submit(layer, rows(1)).result()
        )

    forward(1)
    front.client.update(offer(front))
    with pytest.raises(WeightsChangedError, match="in the middle of a pass, before layer 3; begin again"):
        forward(3)
    for layer in (1, 3):
        np.testing.assert_array_equal(forward(layer), rows(1) + np.float32(10 + layer))


def test_each_of_several_slow_passes_raises_whatever_task_and_loop_its_calls_are_in(front, transport):
    client = moe_cluster.AsyncClient(front.address, transport=transport)

    async def twice(layer):
        return await asyncio.gather(*(client.forward(layer, rows(1)) for _ in range(2)), return_exceptions=True)

    asyncio.run(twice(1))
    front.client.update(offer(front))
    assert [type(outcome) for outcome in asyncio.run(twice(3))] == [WeightsChangedError] * 2
    asyncio.run(client.close())


@ONCE
def test_passes_under_way_do_not_wait_in_the_client_behind_those_that_are_held(make_front):
    front = make_front(layers=LAYERS, limits=replace(LIMITS, max_client_requests=16))

    def with_futures():
        return {round(front.client.submit(layer, rows(1) * 0).result()[0, 0]) - layer for layer in LAYERS}

    with running(*[with_futures] * 12) as results:
        flip(front.connect(), [front], results, times=2)


@ONCE
def test_a_slow_pass_through_a_pool_raises_too(make_front):
    fronts = make_front(layers=(1,)), make_front(layers=(2,))
    with moe_cluster.Client([front.address for front in fronts]) as client:
        client.forward(1, rows(1))
        client.update(offer(*fronts))
        with pytest.raises(WeightsChangedError, match="in the middle of a pass"):
            client.forward(2, rows(1))


def test_a_call_that_timed_out_may_be_made_again_and_is_still_of_its_pass(front):
    front.client.forward(1, rows(1))
    front.replica.open.clear()
    with pytest.raises(moe_cluster.DeadlineExceededError):
        front.client.forward(3, rows(1), timeout=0.2)
    front.replica.open.set()
    front.client.update(offer(front))
    with pytest.raises(WeightsChangedError):
        front.client.forward(3, rows(1))


def test_a_queued_request_is_answered_before_the_swap(front):
    blocker, queued = hold(front), front.client.submit(3, rows(2))
    wait_until(lambda: front.traffic()["queued_tokens"])
    with ThreadPoolExecutor() as pool:
        update = pool.submit(front.client.update, offer(front))
        wait_until(lambda: front.client.describe().updating)
        front.replica.open.set()
        update.result()
    np.testing.assert_array_equal(blocker.result(), rows(1) + 1)
    np.testing.assert_array_equal(queued.result(), rows(2) + 3)


@ONCE
@pytest.mark.parametrize("layers", [(1, 3), (2, 4)], ids=["the same layers", "other layers"])
def test_a_pool_is_refused_while_only_one_of_its_services_has_been_updated(make_front, layers):
    one, two = make_front(), make_front(layers=layers)
    addresses, new = [one.address, two.address], offer(one, two, samples=b"next")
    with moe_cluster.Client(addresses, timeout=20) as old:
        old.forward(1, rows(1))
        one.client.update(new)
        with moe_cluster.Client(addresses, timeout=20) as fresh:
            for client in (old, fresh):
                with pytest.raises(moe_cluster.ConfigError, match=r"different models.*`update` them together"):
                    [client.forward(1, rows(1)) for _ in range(4)]
        old.update(new)
        assert [shift_of(old, layer) for layer in (1, layers[1])] == [10, 10]
