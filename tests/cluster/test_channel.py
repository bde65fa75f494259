"""The step channel on real sockets, with threads for hosts."""

import asyncio
import socket
import threading
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

from moe_cluster.serving.channel import FrontEnd, HostEnd, Vitals
from moe_cluster.serving.replica import StepLost
from moe_cluster.wire.steps import HostRole, ShardResult, Step, shard_rows

KEY, HIDDEN = b"k" * 32, 1023
LAYOUTS = {"router": [(HIDDEN, np.dtype(np.float16))], "logits": [(HIDDEN, np.dtype(np.float16)), (1, np.float32)]}
ALONE, NO_VITALS = HostRole(1, (0,), (0,)), Vitals(0, 0, 0, 0, 0)


def rows(tokens):
    return np.random.default_rng(tokens).standard_normal((tokens, HIDDEN)).astype(np.float16)


def echoing(role=ALONE, before_answer=tuple):
    end = HostEnd("127.0.0.1", KEY, role, lambda _, source: LAYOUTS[source])

    def serve():
        with suppress(ConnectionError):
            while True:
                *_, shards = end.receive()
                before_answer()
                loads = {shard: np.array([shard, given[-1].sum()], np.int32) for shard, given in shards.items()}
                end.answer(
                    {shard: ShardResult(given[0], loads[shard], loads[shard][:0]) for shard, given in shards.items()},
                    NO_VITALS,
                )

    threading.Thread(target=serve, daemon=True).start()
    return end.endpoint


def with_channel(endpoints, use, key=KEY):
    async def run():
        channel = FrontEnd(endpoints, key)
        try:
            return await asyncio.wait_for(use(channel), 60)
        finally:
            channel.close("done")

    return asyncio.run(run())


def test_small_empty_and_large_steps_in_flight_come_back_whole_and_in_order():
    roles = HostRole(4, (0, 2), (0, 2)), HostRole(4, (1, 3), (1, 3)), HostRole(4, (1,), ())
    sizes = [1, 8000, 0, 3, 4096, 4096, 17]
    steps = [(Step(0, "logits", -(-n // 16) * 16 or 16), [rows(n), np.ones((n, 1), np.float32)]) for n in sizes]
    answers = with_channel(list(map(echoing, roles)), lambda c: asyncio.gather(*(c.run(*step) for step in steps)))
    for (step, (x, _)), (y, load, _) in zip(steps, answers, strict=True):
        np.testing.assert_array_equal(y, x)
        assert load.tolist() == [[shard, len(x[shard_rows(len(x), step.bucket // 4, shard)])] for shard in range(4)]


def test_a_silent_stranger_and_a_wrong_key_get_nothing_and_hold_nobody_up():
    endpoint, x = echoing(), rows(2)
    address = endpoint.ip, endpoint.port
    with socket.create_connection(address), socket.create_connection(address, 30) as guesser:
        guesser.sendall(b"x" * len(KEY))
        assert guesser.recv(1) == b""
        y, *_ = with_channel([endpoint], lambda channel: channel.run(Step(0, "router", 2), [x]))
    np.testing.assert_array_equal(y, x)


def test_a_front_end_with_another_generations_key_is_told_that_its_connection_ended():
    async def use(channel):
        answer = channel.run(Step(0, "router", 1), [rows(1)])
        channel.close(await channel.watch(1, tuple))
        await answer

    with pytest.raises(StepLost, match=r"waiting for hosts \[0\]; host 0: .*(closed|reset)"):
        with_channel([echoing()], use, key=b"o" * len(KEY))


def test_a_large_step_arrives_while_the_one_before_it_is_computed():
    computed, x = threading.Event(), np.zeros((32768, HIDDEN), np.float16)  # far more than the kernel's buffers hold

    async def use(channel):
        answers = [channel.run(Step(0, "router", len(x)), [x]) for _ in range(2)]
        while channel._links[0]._outgoing:
            await asyncio.sleep(0.01)
        assert not answers[0].done()
        computed.set()
        await asyncio.gather(*answers)

    with_channel([echoing(before_answer=computed.wait)], use)


def test_rows_are_copied_only_by_the_sockets():
    endpoint, x = echoing(), rows(4096)
    tracemalloc.start()
    try:
        with_channel([endpoint], lambda channel: channel.run(Step(0, "router", len(x)), [x]))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 2 <= peak / x.nbytes < 2.2  # as the host received them, and as the front-end did
