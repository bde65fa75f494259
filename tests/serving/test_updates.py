"""An update is whole, or does not happen."""

import asyncio
import logging
import queue
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import moe_cluster
from moe_cluster.cli.status import render
from moe_cluster.monitoring.series import samples
from moe_cluster.serving.frontend import handlers
from moe_cluster.serving.frontend.access import Access
from moe_cluster.serving.frontend.commit import Commit
from moe_cluster.serving.frontend.server import Ports
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.hosts_pb2 import HOLD_NONE
from moe_cluster.wire.moe_pb2_grpc import MoeClusterStub
from tests.service import wait_until
from tests.serving.certificates import Authority
from tests.serving.conftest import ONCE
from tests.serving.test_weights import NEW, offer, running, shift_of

pytestmark = ONCE


def shifts(front):
    with moe_cluster.Client(front.address, timeout=20) as client:
        return {shift_of(client, layer) for _ in front.replicas for layer in (3, 1)}


def states(front):
    return [update["state"] for update in front.client.status()["updates"]]


def pause_staging(front, at_layer):
    """Returns what lets it go on."""
    go_on = asyncio.Event()
    front.replica.on_stage = lambda layer: go_on.wait() if layer == at_layer else asyncio.sleep(0)
    return lambda: front.loop.call_soon_threadsafe(go_on.set)


def test_each_layer_is_reported_and_then_all_are_served(front):
    progress = []
    assert front.client.update(offer(front), on_progress=progress.append) == progress
    assert [tuple(layer.values()) for layer in progress] == [(1, NEW, False, 1, 2), (3, NEW, False, 2, 2)]
    assert shifts(front) == {10}
    assert [layer["skipped"] for layer in front.client.update("new")] == [True, True]


def test_a_failure_at_a_later_layer_changes_nothing_and_is_shown_everywhere(front, caplog):
    caplog.set_level(logging.INFO)
    before = front.client.describe()
    with pytest.raises(
        moe_cluster.Error, match=rf"a.safetensors\. The update failed, and tiny .*{before.model_digest}"
    ):
        front.client.update(offer(front, name="bad", broken=[3]))
    assert (front.client.describe(), shifts(front), front.replica.staged) == (before, {0}, [])

    front.client.update(offer(front))
    status, digest = front.client.status(), front.client.describe().model_digest
    text, series = "\n".join(render(status)), {(s.name, *s.labels.values()): s.value for s in samples(status)}
    assert f"weights {digest}, from new" in text
    assert "to 'bad': failed: a.safetensors" in text and f"to 'new': committed as {digest}" in text
    assert series["moe_weights_info", "new", digest, "new", ""] == 1
    assert series["moe_updates_total", "new", "failed"] == series["moe_updates_total", "new", "committed"] == 1
    assert "the update failed: a.safetensors" in caplog.text and f"now serving new (digest {digest})" in caplog.text


def test_a_caller_that_leaves_changes_nothing(front):
    pause_staging(front, 3)
    with pytest.raises(moe_cluster.DeadlineExceededError):
        front.client.update(offer(front), timeout=0.5)
    wait_until(lambda: states(front) == ["failed"])
    assert (shifts(front), front.replica.staged) == ({0}, [])


def test_one_update_runs_at_a_time_and_no_expert_moves_meanwhile(front):
    go_on = pause_staging(front, 3)
    with ThreadPoolExecutor() as pool:
        update = pool.submit(front.client.update, offer(front))
        wait_until(lambda: front.replica.staged)
        with pytest.raises(moe_cluster.ResourceExhaustedError, match="an update is running"):
            front.client.update("new")
        assert front.replica.changing.locked() and shifts(front) == {0}
        go_on()
        update.result()


@pytest.mark.parametrize("broken", [[], [3]], ids=["good", "bad"])
def test_an_update_that_comes_during_a_restart_is_checked_by_the_next_hosts(front, broken):
    front.set_ready(False)
    with ThreadPoolExecutor() as pool:
        update = pool.submit(front.client.update, offer(front, broken=broken))
        wait_until(lambda: states(front) == ["staging"])
        front.set_ready(True)
        assert bool(update.exception()) == bool(broken)
    assert shifts(front) == {0 if broken else 10}


def test_a_replica_that_is_down_comes_back_with_the_new_weights(make_front):
    front = make_front(2)
    front.set_ready(False, 1)
    front.client.update(offer(front))
    front.set_ready(True, 1)
    front.set_ready(False, 0)
    assert shifts(front) == {10}


def test_a_commit_waits_for_a_pass_that_only_lost_hosts_have_seen(make_front):
    front = make_front(2)
    front.set_ready(False, 1)
    assert shift_of(front.client, 1) == 0
    front.set_ready(True, 1)
    front.set_ready(False, 0)
    with ThreadPoolExecutor() as pool:
        update = pool.submit(front.connect().update, offer(front))
        wait_until(lambda: states(front) in (["committing"], ["committed"]))
        time.sleep(0.1)
        assert shift_of(front.client, 3) == 0
        update.result()
    assert shifts(front) == {10}


def test_hosts_that_are_lost_while_staging_reload_at_the_commit(front):
    async def lose(layer):
        if layer == 3 and front.replica.generation == 1:
            await front.replica.stop()
            front.replica.restart("it was lost")

    front.replica.on_stage = lose
    front.client.update(offer(front))
    assert (front.replica.generation, shifts(front)) == (3, {10})


def test_without_room_calls_wait_through_the_reload(front):
    front.replica.has_room = False
    with running(lambda: {shift_of(front.client, layer) for layer in (1, 3)}) as results:
        front.connect().update(offer(front))
        wait_until(lambda: {10} in results)
    assert front.replica.generation == 2 and all(len(shifts) == 1 for shifts in results)


def test_a_reload_that_fails_ends_on_the_old_weights(front):
    front.replica.has_room, before = False, front.client.describe()
    with pytest.raises(moe_cluster.Error, match=r"could not load the weights: a.safetensors is gone.*tiny .* still"):
        front.client.update(offer(front, vanishing=True))
    assert (shifts(front), front.client.describe(), states(front)) == ({0}, before, ["failed"])


def test_when_no_host_can_read_the_old_files_the_front_end_checks_the_new(front):
    front.set_ready(False)
    front.replica.load_error, front.replica.restarts_itself = "the old files are gone", True
    with pytest.raises(moe_cluster.Error, match=r"a\.safetensors"):
        front.client.update(offer(front, broken=[1]))
    front.client.update(offer(front))
    assert shifts(front) == {10}


def test_a_failure_at_one_front_end_changes_no_other(make_front):
    one, two = make_front(), make_front()
    offer(one), offer(two, broken=[3])
    with moe_cluster.Client([one.address, two.address]) as client:
        with pytest.raises(moe_cluster.Error, match=rf"{two.address}: .*a\.safetensors.*no other was changed"):
            client.update("new")
        wait_until(lambda: states(one) == ["failed"])
    assert shifts(one) == shifts(two) == {0}


def test_an_address_that_is_down_is_an_error_at_once(make_front):
    one, two = make_front(), make_front()
    two.stop()
    client = moe_cluster.Client([one.address, two.address])
    with client, pytest.raises(moe_cluster.UnavailableError, match=f"{two.address}.*none was changed"):
        client.update(offer(one), timeout=60)
    assert states(one) == []


def test_a_dns_name_stands_for_all_its_front_ends(make_front, monkeypatch, tmp_path):
    authority = Authority(tmp_path)
    access = Access(tls=authority.issue("experts.test"))
    one = make_front(access=access)
    port = int(one.address.split(":")[1])
    two = make_front(access=access, ports=Ports("127.0.0.2", port))
    found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ip, 0)) for ip in ("127.0.0.1", "127.0.0.2")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
    with moe_cluster.Client(f"experts.test:{port}", tls=moe_cluster.Tls(authority.file)) as client:
        assert len(client.update(offer(one, two))) == 4
    assert one.replica.model.shift == two.replica.model.shift == 10


@pytest.mark.parametrize(("steps", "leaves", "shift"), [("h", False, 0), ("h", True, 0), ("hs", True, 10)])
def test_calls_go_on_when_a_joint_updates_caller_is_lost(front, monkeypatch, steps, leaves, shift):
    monkeypatch.setattr(handlers, "_HOLD_SECONDS", 0.3)
    requests, orders = queue.SimpleQueue(), {"h": pb.UpdateStep(hold=True), "s": pb.UpdateStep(swap=True)}
    with grpc.insecure_channel(front.address) as channel:
        replies = MoeClusterStub(channel).UpdateJointly(iter(requests.get, None))
        for step in (pb.UpdateStep(stage=pb.UpdateRequest(model=offer(front))), *map(orders.get, steps)):
            requests.put(step)
            next(reply for reply in replies if not reply.HasField("progress"))
        if leaves:
            replies.cancel()
        assert shifts(front) == {shift}
        requests.put(None)
    wait_until(lambda: states(front) == ["committed" if shift else "failed"])


def test_a_caller_that_is_cancelled_while_the_calls_are_being_released_does_not_stop_that(front, monkeypatch):
    order = Commit._order

    async def leave():
        async def order_slowly(commit, hold):
            if hold == HOLD_NONE:
                update.cancel()
                await asyncio.sleep(0.05)
            return await order(commit, hold)

        monkeypatch.setattr(Commit, "_order", order_slowly)
        request, updater = pb.UpdateRequest(model=offer(front)), front.server._handlers.updater
        update = asyncio.create_task(updater.update(request, lambda _: asyncio.sleep(0), lambda staged: staged.hold()))
        await asyncio.wait([update])

    front.run(leave())
    assert shifts(front) == {0}


def test_an_update_needs_the_admin_token(make_front):
    access = Access(("client-" * 4,), ("admin-" * 4,))
    fronts = make_front(access=access), make_front(access=access)
    for addresses in ([fronts[0].address], [front.address for front in fronts]):
        client = moe_cluster.Client(addresses, token="client-" * 4)
        with client, pytest.raises(moe_cluster.PermissionDeniedError):
            client.update(offer(*fronts))
        with moe_cluster.Client(addresses, token="admin-" * 4) as client:
            assert len(client.update("new")) == 2 * len(addresses)
