import shutil

import pytest

import moe_cluster
from tests.checkpoints import write_tiny


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    write_tiny("qwen2_moe", folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture(scope="module")
def experts(base):
    return moe_cluster.load(base, mesh="data=1")


@pytest.fixture
def copy(base, tmp_path):
    return shutil.copytree(base, tmp_path / "copy")
