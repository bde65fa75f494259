"""`moe_cluster.serve`, as a program or a notebook uses it."""

import asyncio
import os
import subprocess
import sys

import jax.numpy as jnp
import psutil
import pytest

import moe_cluster
from moe_cluster.checkpoint import family, register_family
from moe_cluster.checkpoint.families import BUILT_IN
from moe_cluster.client.sameness import services_differ
from moe_cluster.service.checks import open_served
from tests.cluster.test_update import fine_tune
from tests.service import is_running

QUICK = {"port": 0, "no_dashboard": True, "max_batch_tokens": 16, "layers": [1]}


def processes_of(service):
    return [front := psutil.Process(service.pid), *front.children(recursive=True)]


@pytest.mark.slow
def test_it_runs_beside_the_callers_jax_and_event_loop_and_leaves_nothing(tiny, tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").symlink_to(tiny.folder / "model.safetensors")
    (tmp_path / "config.json").write_text((tiny.folder / "config.json").read_text().replace("deepseek_v3", "acme"))
    monkeypatch.setattr(family, "_families", {})
    register_family("acme", BUILT_IN["deepseek_v3"])
    environment = dict(os.environ)

    async def in_a_notebook():
        with moe_cluster.serve(tmp_path, **QUICK) as service, moe_cluster.Client(service.address) as client:
            tiny.check(client, 5)
            assert jnp.ones(3).sum() == 3
            assert not any("jaxlib" in region.path for region in psutil.Process(service.pid).memory_maps())
            return service, processes_of(service)

    service, started = asyncio.run(in_a_notebook())
    assert not any(map(is_running, started))
    assert dict(os.environ) == environment
    service.stop()


@pytest.mark.slow
def test_a_hosts_refusal_is_raised_as_itself(tiny):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(moe_cluster.ConfigError, match="cannot run 'mmx'"):
        moe_cluster.serve(tiny.folder, kernel="cpu:mmx", **QUICK)
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
@pytest.mark.exhaustive
def test_stop_ends_what_a_killed_front_end_has_left(tiny):
    with moe_cluster.serve(tiny.folder, **QUICK) as service:
        started = processes_of(service)
        started[0].kill()
    assert not any(map(is_running, started))


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"hots": 2}, moe_cluster.ConfigError, "unknown setting 'hots'"),
        ({"mesh": "attn_dp=2"}, moe_cluster.ConfigError, "has 2 devices, but the hosts have 1"),
        ({"model": "/no/such/folder"}, moe_cluster.CheckpointError, "no such folder"),
        ({"config": "/no/such/file"}, moe_cluster.ConfigError, "No such file"),
    ],
)
def test_a_mistake_is_one_of_our_errors(tiny, settings, error, cause):
    with pytest.raises(error, match=cause):
        moe_cluster.serve(**{"model": tiny.folder, "port": 0} | settings)


def test_a_model_is_described_without_jax(tiny):
    program = "import sys; from moe_cluster.checkpoint import open_model; open_model(sys.argv[1]).layer_infos(); "
    program += "print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, tiny.folder], text=True) == "False\n"


@pytest.mark.slow
def test_two_services_pool_their_layers(tiny, tmp_path):
    (token := tmp_path / "token").write_text("t" * 32)
    flags = {"port": 0, "dashboard": False, "max_batch_tokens": 16, "token_file": token, "cache_dir": tmp_path}
    with (
        moe_cluster.serve(tiny.folder, layers=[1], **flags) as a,
        moe_cluster.serve(tiny.folder, layers=[2], **flags) as b,
        moe_cluster.Client(f"{a.address},{b.address}", token="t" * 32) as client,
    ):
        assert [info.layer for info in client.describe().layers] == [1, 2]
        for layer in (1, 2):
            tiny.check(client, 5, layer)


@pytest.mark.parametrize("changed", ["gate.weight", ".experts.", "self_attn"])
def test_services_of_other_layers_are_told_apart_by_their_origins(tiny, tmp_path, changed):
    def served(folder, layer, **settings):
        return open_served(moe_cluster.ServiceConfig(str(folder), layers=[layer], **settings)).describe(())

    first, other = served(tiny.folder, 1), served(fine_tune(tiny.folder, tmp_path, 2, changed), 2)
    for same in (served(tiny.folder, 2), served(tiny.folder, 2, quantize="int8")):
        assert not services_differ(first, same) and same.model_fingerprint == first.model_fingerprint
    assert "their checkpoints differ" in services_differ(first, other)
    assert other.model_fingerprint != first.model_fingerprint
    assert services_differ(first, served(tiny.folder, 2, load_format="dummy")) == "one has random weights"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"plaintext_rows": True}], ids=["all encrypted", "plaintext rows"])
def test_beyond_loopback_a_service_has_tls_of_its_own(tiny, tmp_path, monkeypatch, flags):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr("moe_cluster.service.checks.is_loopback", lambda _: False)  # Tests listen on no other address.
    (token := tmp_path / "token").write_text("t" * 32)
    flags |= {"port": 0, "dashboard": False, "max_batch_tokens": 16, "token_file": token, "cache_dir": tmp_path}
    with moe_cluster.serve(tiny.folder, layers=[1], **flags) as service:
        for tls in (service.tls, moe_cluster.Tls(tmp_path / "moe-cluster/tls/ca.pem")):
            with moe_cluster.Client(service.address, token="t" * 32, tls=tls, transport="direct") as client:
                tiny.check(client, 5)
                peers = client._first_core.pool.upstreams[0].peers
                has_tls = {bool(peer.endpoint.certificate) for peer in (peers.front, *peers.gangs[0].hosts)}
                assert has_tls == {"plaintext_rows" not in flags}
        plain = moe_cluster.Client(service.address, token="t" * 32, retries=False)
        with plain, pytest.raises(moe_cluster.UnavailableError):
            plain.describe()
