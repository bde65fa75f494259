import numpy as np
import pytest

from tests.checkpoints import block_output, moe_blocks, write_tiny
from tests.reference import row_error


class Tiny:
    """A tiny DeepSeek-V3 on disk, whose layers 1 and 2 are MoE."""

    def __init__(self, folder):
        self.folder, self.blocks = folder, moe_blocks(write_tiny("deepseek_v3", folder))

    def rows(self, tokens):
        return np.random.default_rng(tokens).normal(size=(tokens, 64)).astype(np.float32)

    def check(self, client, tokens, layer=1):
        x = self.rows(tokens)
        assert row_error(client.forward(layer, x), block_output(self.blocks[layer], x)) < 1e-4


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("tiny deepseek"))
