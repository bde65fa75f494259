"""Which weights answered: digests, pins and updates. Weights with a `shift` add that much more to each row."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import moe_cluster
from moe_cluster.serving.frontend.access import Access
from moe_cluster.serving.frontend.server import Ports
from tests.service import wait_until
from tests.serving.conftest import ONCE, hold, rows
from tests.serving.hosts import Weights

OLD, NEW = f"{0:016}", f"{10:016}"


def offer(front, name="new", shift=10, **options):
    front.updates[name] = Weights(front.description.layers, shift, name, **options)
    return name


def digests(front):
    return [info.weights_digest for info in front.client.describe().layers]


def test_a_reply_says_its_times_and_its_weights(front, call):
    receipts = []
    for tokens in (300, 0):
        call(front.address)(1, rows(tokens), on_reply=receipts.append)
    assert [receipt.weights_digest for receipt in receipts] == [OLD, OLD]
    assert min(receipts[0].queue_seconds, receipts[0].compute_seconds) > 0


def test_a_plain_client_follows_with_a_warning_and_a_pinned_one_refuses(front, caplog):
    pinned, progress = front.connect(pin=True), []
    for client in (front.client, pinned):
        client.forward(1, rows(1))
    assert front.client.update(offer(front), on_progress=progress.append) == progress
    assert [(layer["layer"], layer["done"], layer["total"]) for layer in progress] == [(1, 1, 2), (3, 2, 2)]

    np.testing.assert_array_equal(front.client.forward(1, rows(2)), rows(2) + 11)
    assert f"layer 1 have changed from {OLD} to {NEW}" in caplog.text
    for layer, tokens in ((1, 2), (3, 2), (3, 0)):
        with pytest.raises(moe_cluster.WeightsChangedError, match=f"{NEW}, not the pinned '{OLD}'"):
            pinned.forward(layer, rows(tokens))
    pinned.pin()
    np.testing.assert_array_equal(pinned.forward(3, rows(2)), rows(2) + 13)
    assert (front.client.status()["model"], digests(front)) == ("new", [NEW, NEW])


def test_a_pinned_client_refuses_another_model_on_the_same_port(make_front):
    old = make_front()
    (pinned := old.connect(pin=True)).forward(1, rows(1))
    old.stop()
    make_front(ports=Ports(port=int(old.address.split(":")[1])), shift=10)
    with pytest.raises(moe_cluster.WeightsChangedError):
        pinned.forward(1, rows(1))


@pytest.mark.parametrize("hosts", [1, 3])
@pytest.mark.parametrize("tokens", [700, 7000])
def test_an_answer_of_several_steps_is_never_a_mix(make_front, hosts, tokens):
    front = make_front(hosts=hosts)
    front.replica.open.clear()
    future, pinned = front.client.submit(1, rows(tokens)), front.connect(pin=True).submit(1, rows(700))
    wait_until(lambda: front.replica.steps and front.traffic()["queued_tokens"] > 1000)
    with ThreadPoolExecutor() as pool:
        update = pool.submit(front.client.update, offer(front))
        wait_until(lambda: front.replica.servers[0]._awaited)
        front.replica.open.set()
        update.result()
    np.testing.assert_array_equal(future.result(), rows(tokens) + 11)
    assert isinstance(pinned.exception(), moe_cluster.WeightsChangedError)


def test_a_failed_update_says_which_layers_are_new_and_can_be_run_again_or_reversed(front):
    with pytest.raises(moe_cluster.Error, match=r"layer 3 failed: a.safetensors; layers \[1\] are new; run the update"):
        front.client.update(offer(front, broken=[3]))
    assert (digests(front), front.client.describe().model) == ([NEW, OLD], "tiny")
    np.testing.assert_array_equal(front.client.forward(3, rows(2)), rows(2) + 3)
    assert [layer["skipped"] for layer in front.client.update(offer(front))] == [True, False]
    front.client.update(offer(front, "old", shift=0))
    np.testing.assert_array_equal(front.client.forward(1, rows(2)), rows(2) + 1)


def test_an_update_ends_only_when_a_replica_that_was_down_serves_it(make_front):
    front = make_front(2)
    front.set_ready(False, 1)
    with ThreadPoolExecutor() as pool:
        update = pool.submit(front.client.update, offer(front))
        wait_until(lambda: digests(front) == [NEW, NEW])
        with pytest.raises(moe_cluster.ResourceExhaustedError, match="an update is running"):
            front.client.update("new")
        front.set_ready(True, 1)
        update.result()
    front.set_ready(False, 0)
    np.testing.assert_array_equal(front.client.forward(1, rows(2)), rows(2) + 11)


def test_a_queued_request_gets_the_weights_of_its_own_step(front):
    blocker, receipts = hold(front), []
    queued = front.client.submit(1, rows(2), on_reply=receipts.append)
    with ThreadPoolExecutor() as pool:
        update = pool.submit(front.client.update, offer(front))
        wait_until(lambda: front.replica.servers[0]._awaited)
        front.replica.open.set()
        update.result()
    np.testing.assert_array_equal(blocker.result(), rows(1) + 1)
    np.testing.assert_array_equal(queued.result(), rows(2) + 11)
    assert receipts[0].weights_digest == NEW


def test_an_update_needs_the_admin_token(make_front):
    front = make_front(access=Access(("client-" * 4,), ("admin-" * 4,)))
    with pytest.raises(moe_cluster.PermissionDeniedError):
        front.connect(token="client-" * 4).update(offer(front))
    assert len(front.connect(token="admin-" * 4).update("new")) == 2


@ONCE
def test_a_request_of_two_waves_ends_while_an_update_passes_between_addresses(make_front):
    one, two = make_front(), make_front()
    with moe_cluster.Client([one.address, two.address], timeout=20) as client:
        client.forward(1, rows(4000))
        one.client.update(offer(one))
        assert len(np.unique((client.forward(1, rows(4000)) - rows(4000)).round())) == 1


def test_a_cut_request_ends_when_an_update_failed_on_one_replica(make_front):
    front = make_front(2)

    async def refuse(origin, unchanged):
        raise front.broken_error

    front.replicas[1].replace = refuse
    with pytest.raises(moe_cluster.Error, match="on replicas"):
        front.client.update(offer(front))
    assert len(np.unique((front.client.forward(1, rows(200), timeout=20) - rows(200)).round())) == 1


@ONCE
def test_a_new_client_is_served_while_an_update_passes_between_addresses(make_front):
    one, two = make_front(fingerprint="aa"), make_front(fingerprint="aa")
    one.server._handlers.updater._opener = lambda request: (one.updates[request.model], "bb")
    one.client.update(offer(one))
    with moe_cluster.Client([one.address, two.address], timeout=20) as client:
        assert len(client.forward(1, rows(1))) == 1
