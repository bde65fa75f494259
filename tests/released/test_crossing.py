"""The released clients and commands against today's server, and today's against the released server."""

import numpy as np
import pytest

import moe_cluster
from tests.reference import row_error
from tests.released import surface, visitor
from tests.released.trees import ROOT, Tree, recorded, write_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return Tree.released(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def check(answers, model):
    local = moe_cluster.load(model, kernel="xla")
    expected = {name: local.forward(1, visitor.X, **routes) for name, routes in visitor.ROUTES.items()}
    assert len(answers) == 12
    for name, y in answers.items():
        call, routes = name.split()
        assert y.dtype == np.float32
        assert row_error(y, expected[routes]) < (0.15 if call == "fp8" else 1e-5), name


def test_released_clients_with_todays_server(old, model, tmp_path):
    new = Tree(ROOT)
    with new.serve(model) as service:
        check(old.visit(service.address, tmp_path / "answers.npz"), model)
        assert "ready" in old.command("status", service.address)
        assert not surface.losses(recorded("surface")["outputs"], new.outputs(service.address, model))


def test_todays_clients_with_the_released_server(old, model, tmp_path):
    new = Tree(ROOT)
    with old.serve(model) as service:
        check(new.visit(service.address, tmp_path / "answers.npz"), model)
        assert "ready" in new.command("status", service.address)
