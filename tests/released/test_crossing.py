"""The released clients and commands against today's server, and today's against the released server."""

import numpy as np
import pytest

import moe_cluster
from moe_cluster.monitoring.series import samples
from tests.reference import row_error
from tests.released import surface, visitor
from tests.released.trees import ROOT, Tree, recorded, write_model

pytestmark = pytest.mark.slow

BEHAVIOUR = recorded("behaviour")
QUICK = "--exchange", "gather", "--max-batch-tokens", 8  # few programs to compile


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return Tree.released(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def check(answers, model):
    local = moe_cluster.load(model, kernel="xla")
    expected = {name: local.forward(1, visitor.X, **routes) for name, routes in visitor.ROUTES.items()}
    assert len(answers) == 10
    for name, y in answers.items():
        call, routes = name.split()
        assert y.dtype == np.float32
        assert row_error(y, expected[routes]) < (0.15 if call == "fp8" else 1e-5), name


def test_released_clients_with_todays_server(old, model, tmp_path):
    with (new := Tree(ROOT)).serve(model, *QUICK) as service:
        check(old.visit(service.address, tmp_path / "answers.npz"), model)
        assert "ready" in old.command("status", service.address)
        outputs = new.json_outputs(service.address, model)

    assert not surface.losses(BEHAVIOUR["json"], surface.shape_of(outputs))
    assert outputs["bench"]["version"] == 1
    outputs["status"]["replicas"][0]["hosts"][0]["memory_limit"] = 1  # a CPU reports none
    metrics = {sample.name: list(sample.labels) for sample in samples(outputs["status"])}
    assert not surface.losses(BEHAVIOUR["metrics"], metrics)


def test_todays_clients_with_the_released_server(old, model, tmp_path):
    with old.serve(model, *QUICK) as service:
        check((new := Tree(ROOT)).visit(service.address, tmp_path / "answers.npz"), model)
        assert "ready" in new.command("status", service.address)
