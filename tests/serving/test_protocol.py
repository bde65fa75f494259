"""The service as a client with nothing but the schema meets it."""

import asyncio
import subprocess
import sys

import grpc
import numpy as np
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import moe_cluster
from moe_cluster.serving.frontend.server import Ports, Server
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import read_tensor
from moe_cluster.wire.moe_pb2_grpc import MoeClusterStub
from tests.service import wait_until
from tests.serving.conftest import LIMITS, ONCE, request, rows

pytestmark = ONCE


@pytest.fixture
def channel(front):
    with grpc.insecure_channel(front.address) as channel:
        yield channel


def test_the_stubs_are_current(transport):
    assert subprocess.run([sys.executable, "tools/generate_stubs.py", "--check"]).returncode == 0


def test_a_stream_answers_by_id_and_outlives_a_bad_request(front, channel):
    front.replica.open.clear()
    x = rows(6).reshape(2, 3, 16)
    sent = [
        request(7, 1, x),
        request(8, 2, x),
        request(7, 3, x),
        request(9, 3, x),
        pb.ForwardRequest(id=9, cancel=True),
    ]
    replies = MoeClusterStub(channel).ForwardStream(iter(sent))
    failed = [next(replies) for _ in range(3)]
    front.replica.open.set()
    (answered,) = replies

    assert [(reply.id, reply.error.code) for reply in failed] == [(8, 3), (7, 3), (9, 1)]
    assert answered.id == 7
    np.testing.assert_array_equal(read_tensor("y", answered.y), x + 1)


def test_a_reply_tells_waiting_from_computing(front, channel):
    front.replica.open.clear()
    stub = MoeClusterStub(channel)
    first = stub.Forward.future(request(0, 1, rows(1)))
    wait_until(lambda: front.replica.steps)
    second = stub.Forward.future(request(0, 1, rows(1)))
    wait_until(lambda: front.traffic()["requests"] == 2)
    front.run(asyncio.sleep(0.05))
    front.replica.open.set()

    assert first.result().compute_seconds >= 0.05
    assert second.result().queue_seconds >= 0.05


@pytest.mark.parametrize(
    ("message", "code", "words"),
    [
        (pb.ForwardRequest(layer=1), "INVALID_ARGUMENT", "x: expected a tensor"),
        ({"dtype": 0, "shape": [1, 16], "data": bytes(64)}, "INVALID_ARGUMENT", "x: expected a known dtype"),
        ({"dtype": 1, "shape": [1 << 30, 16], "data": bytes(64)}, "INVALID_ARGUMENT", "x: expected 68719476736 bytes"),
        ({"dtype": 1, "shape": [-1, -16], "data": bytes(64)}, "INVALID_ARGUMENT", "x: expected a shape"),
        ({"dtype": 1, "shape": [3001, 16], "data": bytes(3001 * 64)}, "RESOURCE_EXHAUSTED", "max_request_tokens"),
        ({"dtype": 1, "shape": [9000, 16], "data": bytes(9000 * 64)}, "RESOURCE_EXHAUSTED", "larger than max"),
    ],
    ids=["no x", "dtype", "size", "negative", "tokens", "bytes"],
)
def test_a_malformed_message_is_refused(channel, message, code, words):
    with pytest.raises(grpc.RpcError) as caught:
        MoeClusterStub(channel).Forward(pb.ForwardRequest(layer=1, x=message) if isinstance(message, dict) else message)
    assert (caught.value.code().name, words in caught.value.details()) == (code, True), caught.value


def test_reflection_gives_the_schema(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"moe_cluster.v1.MoeCluster", "grpc.health.v1.Health"} <= set(database.get_services())
    (service,) = database.FindFileContainingSymbol("moe_cluster.v1.MoeCluster").service
    assert [method.name for method in service.method] == list(
        pb.DESCRIPTOR.services_by_name["MoeCluster"].methods_by_name
    )


def test_while_the_hosts_start_status_answers_and_calls_are_unavailable(front):
    async def start():
        await (server := Server(Ports(), LIMITS)).start("loading", [])
        return server

    server = front.run(start())
    with moe_cluster.Client(server.address, retries=False) as client:
        assert client.status()["model"] == "loading"
        for call in (client.describe, lambda: client.forward(1, rows(1)), lambda: client.submit(1, rows(1)).result()):
            with pytest.raises(moe_cluster.UnavailableError, match="the hosts are starting"):
                call()
    front.run(server.stop())


def test_a_port_in_use_is_not_shared(front):
    async def second():
        Server(Ports(port=int(front.address.split(":")[1])), LIMITS)

    with pytest.raises(moe_cluster.ConfigError, match="choose another --port"):
        front.run(second())
