"""A host holds and reads its own share of a checkpoint, and little more."""

import json
import socket
import subprocess
import sys

import pytest

from moe_cluster.checkpoint import open_model
from tests.checkpoints import GRANITE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

HOST = """
import json, pickle, re, sys
from moe_cluster.actors.jax_group import join
from moe_cluster.actors.gang_spec import Group
from moe_cluster.checkpoint import open_model
from moe_cluster.runtime.host import Runtime
from moe_cluster.runtime.options import RuntimeOptions
from moe_cluster.layer import Choices
from moe_cluster.runtime.warmup.host import Warmup

def memory(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

name, backend, coordinator, cache, rank = sys.argv[1:]
join(Group(coordinator, 2, "cpu", 2, cache, 120), int(rank), "127.0.0.1")
model = pickle.loads(pickle.dumps(open_model(name)))  # as the front-end sends it
runtime = Runtime(model, RuntimeOptions(choices=Choices(backend)))
before = memory("VmRSS")
Warmup(runtime, {}).load(True)
print(json.dumps({"peak": memory("VmHWM") - before, "read": model.bytes_read}))
"""
LAYER = 32 * 3 * 1024 * 512 * 2
SHARE = 24 * LAYER / 2


@pytest.mark.parametrize("backend", ["gmm_ep", "gmm_tp"])
def test_two_hosts_each_read_and_hold_half_of_granite(backend, tmp_path):
    open_model(GRANITE).download()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        command = [sys.executable, "-c", HOST, GRANITE, backend, f"127.0.0.1:{probe.getsockname()[1]}", tmp_path]
    hosts = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True) for rank in "01"]
    for host in hosts:
        report = json.loads(host.communicate(timeout=400)[0].splitlines()[-1])
        over = (report["peak"] - SHARE) / LAYER
        print(f"{backend}: read {report['read'] / SHARE:.3f} of its share, peaked {over:.2f} layers over it")
        assert SHARE <= report["read"] < 1.002 * SHARE  # and the routers
        assert SHARE <= report["peak"] < SHARE + LAYER
