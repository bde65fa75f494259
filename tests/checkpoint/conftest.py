import shutil

import pytest

from tests.checkpoints import write_tiny


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    """A tiny Qwen3-MoE as one file, and as shards with an index. Its layers 0 and 2 are MoE."""
    root = tmp_path_factory.mktemp("pristine")
    write_tiny("qwen3_moe", root / "single").save_pretrained(root / "sharded", max_shard_size="100KB")
    return root


@pytest.fixture
def single(pristine, tmp_path):
    return shutil.copytree(pristine / "single", tmp_path / "single")


@pytest.fixture
def sharded(pristine, tmp_path):
    return shutil.copytree(pristine / "sharded", tmp_path / "sharded")
