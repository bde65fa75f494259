"""Rebalancing a real service of two hosts, whose int8 experts' scales differ a hundredfold."""

import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import pytest

from moe_cluster.balancing.placement_file import Placements
from moe_cluster.calls import Description
from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.cli.main import parse
from moe_cluster.cli.serve import config_from
from moe_cluster.errors import ConfigError
from moe_cluster.service.checks import starting_placements
from moe_cluster.spec import MeshShape
from tests import reference
from tests.checkpoints import edit_tensors, write_tiny
from tests.service import COMMAND, Service, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("balancing")]

MESH = "data=1,attn_dp=2,expert=1,model=1"
FLAGS = ["--hosts", 2, "--layers", "0-1", "--quantize", "int8", "--exchange", "all_to_all", "--spare-slots", 1]
START = np.array([[4, 5, 6, 7, -1], [0, 1, 2, 3, -1]])
X = np.random.default_rng(0).normal(size=(16, 64)).astype(np.float32)
GATES = np.ones((16, 3), np.float32)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def enlarge_odd_experts(name, tensor):
        if name.endswith("w2.weight") and int(name.split(".")[-3]) % 2:
            return {name: 100 * tensor}

    write_tiny("mixtral", folder := tmp_path_factory.mktemp("uneven"))
    edit_tensors(folder, enlarge_odd_experts)
    return open_model(str(folder), ModelOptions((0, 1), quantize="int8"))


def save_start(model, path, mesh=MESH):
    description = Description(model.name, model.model_type, model.layer_infos(), ())
    Placements.of(description, mesh, {0: START}).write(path)
    return path


@pytest.fixture(scope="module")
def service(model, tmp_path_factory):
    start = save_start(model, tmp_path_factory.mktemp("start") / "placements.json")
    with Service(model.name, *FLAGS, "--placement", start, "--rebalance-window", 16) as service:
        yield service


def send(service, experts, layer=0):
    """Returns the device load that this adds."""
    before = service.client.status()["layers"][layer]["device_load"]
    service.client.forward(layer, np.tile(X, (4, 1)), topk_ids=np.tile(experts, (64, 1)), topk_weights=np.ones((64, 3)))
    return np.subtract(service.client.status()["layers"][layer]["device_load"], before).tolist()


def only_on_first_device(reply, layer):
    first, second = np.reshape(reply["layers"][layer]["placement"], (2, -1))
    return np.setdiff1d(first, [*second, -1])[:3]


@contextmanager
def checked_traffic(service, model):
    """Every expert of both layers alone, a row each, against the checkpoint's. Yields each answer's error."""
    ids, errors, stop = np.pad(np.arange(8)[:, None], ((0, 0), (0, 2)), constant_values=-1), [], threading.Event()

    def run(layer):
        experts = [model.reader(layer).expert(n, slice(0, 96)) for n in range(8)]
        right = reference.routed(X[:8], experts, model.first_spec.experts, ids, GATES[:8])
        sizes = np.linalg.norm(right, axis=1)
        assert sizes[1::2].min() > 30 * sizes[::2].max()
        while not stop.is_set():
            y = service.client.forward(layer, X[:8], topk_ids=ids, topk_weights=GATES[:8])
            errors.append(reference.row_error(y, right))

    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(run, layer) for layer in (0, 1)]
        try:
            yield errors
        finally:
            stop.set()
        for finished in runs:
            finished.result()
    assert max(errors) < 1e-4


def test_it_starts_from_a_file_and_the_command_evens_the_load_and_saves_the_result(service, model, tmp_path):
    def rebalance(*flags):
        return subprocess.check_output([*COMMAND, "rebalance", service.address, *flags], text=True)

    assert [send(service, [0, 1, 2], layer) for layer in (0, 1)] == [[0, 192], [192, 0]]
    printed = rebalance("--dry-run")
    assert "2.00 to 1.00" in printed and "would make" in printed
    assert send(service, [0, 1, 2]) == [0, 192]

    reply = json.loads(rebalance("--json", "--save", tmp_path / "saved.json"))

    layer = service.client.status()["layers"][0]
    assert (layer["device_load"], layer["expert_load"]) == ([0, 0], [128] * 3 + [0] * 5)
    assert send(service, [0, 1, 2]) == [96, 96]
    saved = Placements.read(tmp_path / "saved.json").fitted(
        model.layer_infos(), MESH, dict.fromkeys(model.specs, (2, 5))
    )
    assert [placement.tolist() for placement in saved.values()] == [plan["placement"] for plan in reply["layers"]]


def test_twenty_rebalances_under_load_change_no_answer_and_compile_nothing(service, model):
    before, reply = service.replica(), service.client.rebalance()
    with checked_traffic(service, model) as errors:
        for turn in range(20):
            layer, answered = turn % 2, len(errors)
            for _ in range(50):  # the checks' even load may wash the skew out of so short a window
                send(service, only_on_first_device(reply, layer), layer)
                if (reply := service.client.rebalance())["layers"][layer]["moves"]:
                    break
            assert reply["layers"][layer]["moves"]
            wait_until(lambda: len(errors) > answered + 2)  # noqa: B023
    after = service.replica()
    assert after["generation"] == before["generation"]
    assert [host["compiles"] for host in after["hosts"]] == [host["compiles"] for host in before["hosts"]]


def test_hosts_that_die_during_a_rebalance_come_back_with_its_placement(service, model):
    hot, replica = only_on_first_device(service.client.rebalance(), 0), service.replica()
    assert send(service, hot) == [192, 0]
    pid = replica["hosts"][1]["pid"]
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(service.client.rebalance)
        assert wait([call], timeout=1).not_done  # one host has prepared the layer, and the other never will
        os.kill(pid, signal.SIGKILL)
        assert call.result()["layers"][0]["moves"]
    service.wait_for_generation(replica["generation"] + 1)
    assert send(service, hot) == [96, 96]
    with checked_traffic(service, model) as errors:
        wait_until(lambda: len(errors) > 8)


@pytest.mark.exhaustive
def test_it_rebalances_two_replicas_by_itself(model):
    with Service(model.name, *FLAGS, "--replicas", 2, "--rebalance-above", 1.2, "--rebalance-interval", 0.2) as service:
        wait_until(lambda: send(service, [0, 1, 2]) == [96, 96])
        assert service.log.count("layer 0: moved") == 1


def test_a_file_for_another_mesh_is_refused_or_left_to_hosts_that_alone_know_their_devices(model, tmp_path):
    path = save_start(model, tmp_path / "placements.json", "data=1,attn_dp=1,expert=2,model=1")
    options = config_from(parse(["serve", model.name, *map(str, FLAGS), "--placement", str(path)]))
    with pytest.raises(ConfigError, match="the placements are for the mesh"):
        starting_placements(options, model, MeshShape(attn_dp=2))
    assert starting_placements(options, model, None)[0] == MeshShape(expert=2)
