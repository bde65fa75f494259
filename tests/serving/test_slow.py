"""A slow step or request is logged once and shown in the status; and a profile does not outlive its caller."""

import ctypes
import logging
import re
import time

import grpc
import pytest

from moe_cluster.monitoring.slowness import describe
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.moe_pb2_grpc import MoeClusterStub
from tests.service import wait_until
from tests.serving.conftest import hold, rows


def test_quick_requests_are_not_slow_and_held_ones_make_one_line(front, caplog):
    front.client.forward(1, rows(3))
    assert front.client.status()["slowest"] == []
    with caplog.at_level(logging.WARNING):
        futures = [hold(front), *(front.client.submit(3, rows(7)) for _ in range(20))]
        time.sleep(1.3)
        front.replica.open.set()
        for future in futures:
            future.result()
        wait_until(lambda: len(front.client.status()["slowest"]) == 8)

    slowest = front.client.status()["slowest"]
    assert [one["seconds"] for one in slowest] == sorted((one["seconds"] for one in slowest), reverse=True)
    queued = next(one for one in slowest if one["layer"] == 3)
    assert (queued["kind"], queued["tokens"], queued["bytes"], queued["outcome"]) == ("request", 7, 7 * 64, "OK")
    assert (
        queued["id"]
        and queued["queue_seconds"] + queued["compute_seconds"] > 1
        and re.search(r"7 tokens of 448 bytes from 127\.0\.0\.1:\d+, OK", describe(queued))
    )
    assert caplog.text.count(" slow ") == 1


def test_a_request_that_lay_unread_while_its_process_stood_still_is_slow(front):
    front.client.forward(1, rows(1))
    ctypes.PyDLL(None).usleep(1_500_000)  # with the GIL
    front.client.forward(1, rows(2))
    (event,) = wait_until(lambda: front.client.status()["slowest"], 10)
    assert event["unread_seconds"] > 1.4
    assert event["late_hosts"] == []  # The front-end stood still too, so it blames no host.


def test_a_profile_whose_caller_has_gone_ends_at_once(front):
    with grpc.insecure_channel(front.address) as channel:
        profile = MoeClusterStub(channel).Profile
        with pytest.raises(grpc.RpcError, match="DEADLINE"):
            profile(pb.ProfileRequest(steps=1000, max_seconds=60), timeout=0.5)
        time.sleep(0.5)
        assert len(profile(pb.ProfileRequest(steps=1, max_seconds=0.1), timeout=10).traces) == 1
