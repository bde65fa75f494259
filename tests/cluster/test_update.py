"""New weights in a real service, whose one token shard lies on both of its hosts. The tests run in order."""

import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

import moe_cluster
from tests.checkpoints import edit_config
from tests.reference import row_error
from tests.service import COMMAND, Service, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("update")]


def fine_tune(base, folder, factor, changed=".experts."):
    """Written beside its place and then renamed, as a trainer would."""
    shutil.copytree(base, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(base / "model.safetensors")
    save_file({name: a * np.float32(factor) if changed in name else a for name, a in tensors.items()}, folder / "new")
    os.replace(folder / "new", folder / "model.safetensors")
    return folder


def answers(folder, x):
    with moe_cluster.load(folder, mesh="model=1") as experts:
        return {layer: (experts.forward(layer, x), experts.describe().layer(layer).weights_digest) for layer in (1, 2)}


def require_served(client, x, wanted):
    for layer, (y, digest) in wanted.items():
        assert row_error(client.forward(layer, x), y) < 1e-4
        assert client.describe().layer(layer).weights_digest == digest


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return fine_tune(tiny.folder, tmp_path_factory.mktemp("served"), 1)


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """While this file exists, the hosts have no room to stage."""
    return tmp_path_factory.mktemp("flags") / "crowded"


@pytest.fixture(scope="module")
def service(folder, crowded):
    env = {"PYTHONPATH": str(Path(__file__).with_name("crowded")), "CROWDED": str(crowded)}
    with Service(folder, "--hosts", 2, "--mesh", "expert=2", "--spare-slots", 1, env=env) as service:
        yield service


def test_rows_that_enter_at_one_host_reach_the_other(service, tiny):
    assert [bool(host["ingress"]) for host in service.replica()["hosts"]] == [True, False]
    for tokens in (1, 5, 16, 40):
        tiny.check(service.client, tokens)


def test_a_move_from_a_replaced_file_is_refused_and_the_old_weights_serve_on(service, tiny, folder):
    x, ids = tiny.rows(64), np.tile(np.arange(service.client.describe().layer(1).routing.top_k), (64, 1))
    for _ in range(5):
        service.client.forward(1, x, topk_ids=ids, topk_weights=np.ones(ids.shape, np.float32))
    fine_tune(tiny.folder, folder, 1.5)
    with pytest.raises(moe_cluster.Error, match=r"model\.safetensors"):
        service.client.rebalance()
    tiny.check(service.client, 64)


def test_under_load_every_pass_is_wholly_old_or_new_and_nothing_compiles(service, tiny, folder):
    x, stop, compiles = tiny.rows(100), threading.Event(), [host["compiles"] for host in service.replica()["hosts"]]
    old, new = answers(tiny.folder, x), answers(folder, x)
    pinned = moe_cluster.Client(service.address, pin=True)
    require_served(pinned, x, old)

    def engine(transport):
        seen = []
        with moe_cluster.Client(service.address, transport=transport, retries=False) as client:
            while not stop.is_set() or len(seen) < 2:
                for layer in (1, 2):
                    y = client.forward(layer, x, on_reply=seen.append)
                    (right,) = [y for y, digest in (old[layer], new[layer]) if digest == seen[-1].weights_digest]
                    assert row_error(y, right) < 1e-4
                assert (seen[-2].weights_digest == old[1][1]) == (seen[-1].weights_digest == old[2][1])

    with ThreadPoolExecutor() as pool:
        engines = [pool.submit(engine, transport) for transport in ("direct", "grpc")]
        try:
            printed = subprocess.check_output([*COMMAND, "update", service.address, "."], text=True, cwd=folder)
        finally:
            stop.set()
        assert [future.result() for future in engines] == [None, None]

    assert f"[2/2] layer 2: {new[2][1]}\nreplaced 2 of 2 layers" in printed
    assert [layer["weights_digest"] for layer in service.client.status()["layers"]] == [new[1][1], new[2][1]]
    assert [host["compiles"] for host in service.replica()["hosts"]] == compiles
    with pinned:
        with pytest.raises(moe_cluster.WeightsChangedError, match=new[1][1]):
            pinned.forward(1, x)
        pinned.pin()
        require_served(pinned, x, new)


def test_the_same_weights_are_skipped_and_other_shapes_are_refused_before_any_layer(service, folder, tmp_path):
    assert [layer["skipped"] for layer in service.client.update(folder)] == [True, True]
    other = shutil.copytree(folder, tmp_path / "other")
    edit_config(other, num_experts_per_tok=2)
    before = service.client.describe()
    with pytest.raises(moe_cluster.Error, match="same layers, shapes and formats"):
        service.client.update(other)
    assert service.client.describe() == before


def test_placements_are_kept_and_restarted_hosts_come_back_with_the_new_weights(service, tiny, folder, tmp_path):
    moved = service.client.rebalance()["layers"][0]
    assert moved["moves"]
    service.client.update(newer := fine_tune(tiny.folder, tmp_path / "newer", 0.5))
    shutil.rmtree(folder)
    require_served(service.client, x := tiny.rows(9), wanted := answers(newer, x))
    psutil.Process(service.replica()["hosts"][1]["pid"]).kill()
    service.wait_for_generation(2)
    require_served(service.client, x, wanted)
    assert service.client.rebalance(dry_run=True)["layers"][0]["imbalance_before"] < moved["imbalance_before"]


def kill_a_host(service):
    psutil.Process(service.replica()["hosts"][1]["pid"]).kill()
    wait_until(lambda: service.replica()["state"] != "ready")


def test_a_bad_update_during_a_restart_is_refused_and_a_moved_link_does_no_harm(service, tiny, tmp_path):
    (link := tmp_path / "LATEST").symlink_to(good := fine_tune(tiny.folder, tmp_path / "good", 3))
    service.client.update(link)
    link.unlink()
    link.symlink_to(bad := fine_tune(tiny.folder, tmp_path / "bad", 1))
    tensors = load_file(bad / "model.safetensors")
    tensors["model.layers.2.mlp.experts.7.down_proj.weight"][-1, -1] = np.nan  # where no sample looks
    save_file(tensors, bad / "model.safetensors")
    kill_a_host(service)
    with pytest.raises(moe_cluster.Error, match=r"NaN.* The update failed, and .*good"):
        service.client.update(link)
    require_served(service.client, x := tiny.rows(9), answers(good, x))


def test_without_room_the_hosts_reload_and_a_fault_in_that_ends_on_the_old_weights(service, tiny, crowded, tmp_path):
    crowded.touch()
    x, before = tiny.rows(9), service.replica()
    service.client.update(newer := fine_tune(tiny.folder, tmp_path / "newer", 4))
    after = service.replica()
    assert (after["generation"], after["restarts"]) == (before["generation"] + 1, before["restarts"])
    require_served(service.client, x, wanted := answers(newer, x))

    doomed = fine_tune(tiny.folder, tmp_path / "doomed", 5)
    with pytest.raises(moe_cluster.Error, match=r"could not load the weights.* The update failed, and .*newer"):
        service.client.update(doomed, on_progress=lambda layer: layer["done"] == 2 and shutil.rmtree(doomed))
    require_served(service.client, x, wanted)
    crowded.unlink()


@pytest.mark.exhaustive
def test_hosts_do_not_come_back_with_a_replaced_file_until_an_update_names_it(service, tiny, tmp_path):
    served = fine_tune(tiny.folder, tmp_path / "served", 2)
    service.client.update(served)
    fine_tune(tiny.folder, served, 3)
    kill_a_host(service)
    wait_until(lambda: "served/model.safetensors" in service.replica()["last_error"])
    assert service.replica()["state"] == "restarting"
    service.client.update(served)
    assert service.replica()["state"] == "ready"
    require_served(service.client, x := tiny.rows(9), answers(served, x))
