"""One real service of two hosts with two devices each, from its start to its end. The tests run in order."""

import ipaddress
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import moe_cluster
from moe_cluster.transport.blocking import BlockingConnection
from moe_cluster.transport.endpoint import Endpoint
from moe_cluster.transport.handshake import Ticket, new_key
from moe_cluster.wire import fp8
from tests.checkpoints import block_output
from tests.reference import row_error
from tests.service import COMMAND, Service, is_running, wait_until

pytestmark = pytest.mark.xdist_group("embedded")

# As a TPU slice may, give JAX's process ids out in another order than the ranks.
PERMUTED = """
import functools
from moe_cluster.cli import main
from moe_cluster.service import checks
checks.GangSpec = functools.partial(checks.GangSpec, process_ids=(1, 0))
main.main()
"""


@pytest.fixture(scope="module")
def service(tiny):
    flags = "--hosts", 2, "--devices-per-host", 2, "--mesh", "attn_dp=2,model=2", "--step-timeout", 10
    with Service(tiny.folder, *flags, command=[sys.executable, "-c", PERMUTED]) as service:
        yield service


def test_every_token_count_is_right_and_nothing_compiles_after_ready(service, tiny):
    before = service.replica()["hosts"]
    assert [host["process_index"] for host in before] == [1, 0]
    for tokens in range(1, 35):
        tiny.check(service.client, tokens, layer=1 + tokens % 2)
    assert service.client.status()["traffic"]["relayed_tokens"] == 0
    assert [host["compiles"] for host in service.replica()["hosts"]] == [host["compiles"] for host in before] != [0, 0]


@torch.no_grad()
def test_the_callers_logits_and_routes_and_their_load(service, tiny):
    x, block = torch.from_numpy(tiny.rows(21)), tiny.blocks[2]
    logits, weights, ids = block.gate(x)
    before = np.array(service.client.status()["layers"][1]["expert_load"])

    by_logits = service.client.forward(2, x, router_logits=logits)
    by_routes = service.client.forward(2, x, topk_ids=ids, topk_weights=weights)

    assert max(row_error(y, block.experts(x, ids, weights)) for y in (by_logits, by_routes)) < 1e-4
    load = service.client.status()["layers"][1]
    np.testing.assert_array_equal(load["expert_load"] - before, 2 * np.bincount(ids.flatten(), minlength=8))
    assert load["device_load"] == [sum(load["expert_load"][:4])] * 2 + [sum(load["expert_load"][4:])] * 2


def test_deadlines_and_cancellations_among_many_clients_keep_the_hosts_in_step(service, tiny):
    def client(number):
        with moe_cluster.Client(service.address) as experts:
            for turn in range(10):
                experts.submit(1, tiny.rows(40), timeout=0.5)
                experts.submit(2, tiny.rows(9)).cancel()
                tiny.check(experts, 1 + number + turn)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client, range(4)))
    assert service.replica()["generation"] == 1


def test_full_steps_of_every_dtype_follow_each_other_at_once_and_nothing_compiles(service, tiny):
    """Two are then in flight, so that the collectives of one could meet the other's."""
    before, x = service.replica()["hosts"], tiny.rows(300)
    with moe_cluster.Client(service.address, fp8=True) as in_fp8:
        ways = [(service.client, np.float32, 1e-4), (service.client, np.float16, 2e-3), (in_fp8, np.float32, 0.07)]
        calls = [(way, layer) for _ in range(3) for way in ways for layer in (1, 2)]
        x = fp8.unpack(fp8.pack(x), x.dtype).astype(np.float16).astype(np.float32)  # which every way carries exactly
        futures = [client.submit(layer, x.astype(dtype)) for (client, dtype, _), layer in calls]
        for ((_, _, tolerance), layer), future in zip(calls, futures, strict=True):
            assert row_error(future.result(), block_output(tiny.blocks[layer], x)) < tolerance
    assert [host["compiles"] for host in service.replica()["hosts"]] == [host["compiles"] for host in before]


def test_a_bad_row_is_refused_and_a_padding_row_of_nans_gets_zeros(service, tiny):
    x, ids = tiny.rows(40), np.tile(np.int32([0, 5, 7]), (40, 1))
    x[33] = np.nan
    with pytest.raises(moe_cluster.InvalidArgumentError, match=r"x: expected finite values, got nan for token 33$"):
        service.client.forward(1, x)
    ids[33] = -1
    y = service.client.forward(1, x, topk_ids=ids, topk_weights=np.ones(ids.shape))
    assert y.any(axis=1).tolist() == np.isfinite(x).all(axis=1).tolist()
    assert np.isfinite(y).all()


def test_each_host_read_only_its_own_experts(service):
    routed, shared, router = 8 * 3 * 64 * 32 * 4, 3 * 64 * 64 * 4, (8 * 64 + 8) * 4
    reads = [host["bytes_read"] for host in service.replica()["hosts"]]
    assert all(2 * (routed / 2 + shared + router) <= read < 2 * routed for read in reads)


def test_the_status_command(service):
    status = json.loads(subprocess.check_output([*COMMAND, "status", service.address, "--json"]))
    (replica,) = status["replicas"]
    assert (replica["state"], replica["generation"], replica["kernel"][:4]) == ("ready", 1, "cpu:")
    assert all(psutil.pid_exists(host["pid"]) and host["node"] for host in replica["hosts"])
    assert "replica 0: ready, generation 1" in subprocess.check_output([*COMMAND, "status", service.address], text=True)


def test_every_socket_is_on_loopback_and_a_stranger_on_the_step_channel_is_refused(service, tiny):
    connections = [found for process in service.family() for found in process.net_connections()]
    addresses = {ipaddress.ip_address(end.ip) for found in connections for end in (found.laddr, found.raddr) if end}
    assert addresses
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses), addresses

    ip, _, port = service.replica()["hosts"][0]["channel"].rpartition(":")
    with pytest.raises(ConnectionError):
        BlockingConnection(Endpoint(ip, int(port)), Ticket.issue(new_key(), 0), time.monotonic() + 20)
    tiny.check(service.client, 3)


def test_a_row_that_overflows_inside_the_layer_spoils_only_itself(service, tiny):
    x = tiny.rows(16)
    x[5] = 3e38
    y, clean = service.client.forward(1, x), np.arange(16) != 5
    assert not np.isfinite(y[5]).all()
    assert row_error(y[clean], block_output(tiny.blocks[1], x[clean])) < 1e-4


def test_a_lost_host_loses_no_call_and_the_whole_gang_comes_back_from_the_cache(service, tiny):
    old = service.replica()
    hosts = [psutil.Process(host["pid"]) for host in old["hosts"]]
    hosts[1].suspend()  # so that the fault meets a step in flight
    in_flight = [service.client.submit(1, tiny.rows(5)) for _ in hosts]  # one at each
    wait_until(lambda: service.client.status()["traffic"]["queued_bytes"])
    hosts[1].kill()

    for future in in_flight:
        assert row_error(future.result(timeout=120), block_output(tiny.blocks[1], tiny.rows(5))) < 1e-4
    assert service.replica()["generation"] == old["generation"] + 1
    assert re.search("host . (died|failed)", service.replica()["last_error"])

    tiny.check(service.client, 7)
    wait_until(lambda: not any(map(is_running, hosts)))
    assert all(host["cache_hits"] == host["compiles"] > 0 for host in service.replica()["hosts"])


def test_sigterm_finishes_what_was_accepted_and_ends_no_other_cluster(service, tiny):
    with Service(tiny.folder, "--layers", 1) as other:
        ours, host = service.family(), psutil.Process(service.replica()["hosts"][0]["pid"])
        host.suspend()
        relayed = moe_cluster.Client(service.address, transport="grpc")
        accepted = relayed.submit(1, tiny.rows(5))
        wait_until(lambda: service.client.status()["traffic"]["queued_bytes"])
        service.process.terminate()
        wait_until(lambda: service.client.status()["draining"])
        host.resume()

        assert row_error(accepted.result(), block_output(tiny.blocks[1], tiny.rows(5))) < 1e-4
        assert service.process.wait(60) == 0
        assert not [process for process in ours if is_running(process)]
        tiny.check(other.client, 4)
