"""How many threads the CPU kernel uses."""

import time

import joblib
import psutil
import pytest
import torch

import moe_cluster
from moe_cluster import ConfigError, ServiceConfig
from moe_cluster.kernels.cpu import native
from moe_cluster.runtime.numa import Seat, settle
from tests.checkpoints import write_tiny

pytestmark = pytest.mark.skipif(not native.is_built(), reason=native.NOT_BUILT)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tiny("olmoe", path := tmp_path_factory.mktemp("model"))
    return path


def test_a_containers_quota_is_the_default_and_hosts_share_it(folder, monkeypatch, tmp_path):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 12)
    assert moe_cluster.load(folder, mesh="attn_dp=2").runtime.sharding.plan.kernel.threads == 6
    assert moe_cluster.load(folder, mesh="attn_dp=2", threads=4).runtime.sharding.plan.kernel.threads == 2
    assert settle(Seat(0, hosts=4), tmp_path) == 3


def test_one_thread_does_all_the_work(folder):
    experts, x = moe_cluster.load(folder, mesh="data=1", threads=1), torch.randn(2048, 64)
    process, until = psutil.Process(), time.thread_time() + 0.5
    before = {thread.id: thread.user_time for thread in process.threads()}
    while time.thread_time() < until:
        experts.forward(0, x)
    spent = sorted(thread.user_time - before.get(thread.id, 0) for thread in process.threads())
    assert sum(spent[:-1]) < spent[-1] / 3


def test_serve_takes_threads_for_cpus_only(folder):
    assert ServiceConfig("model", threads="3").choices.cores == 3
    with pytest.raises(ConfigError, match="--threads is for the CPU platform"):
        ServiceConfig("model", threads=3, platform="tpu")
    with pytest.raises(ConfigError, match="threads must be a whole number of at least 1"):
        moe_cluster.load(folder, threads=0)
