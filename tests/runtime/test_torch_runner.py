import numpy as np
import pytest
import torch

import moe_cluster
from moe_cluster.kernels.cpu import native
from moe_cluster.runtime import local
from tests import reference
from tests.checkpoints import block_output, moe_blocks, write_tiny


@pytest.mark.skipif(not native.is_built(), reason=native.NOT_BUILT)
def test_torch_tensors_skip_numpy_with_the_same_answers_and_refusals(tmp_path, monkeypatch):
    block = moe_blocks(write_tiny("deepseek_v3", tmp_path))[1]
    experts, x = moe_cluster.load(tmp_path, mesh="attn_dp=1"), torch.randn(2, 3, 64)
    ids, weights = torch.tensor([[[0, 5, -1]] * 3] * 2), torch.rand(2, 3, 3)
    usual = experts.forward(1, x.numpy(), topk_ids=ids.numpy(), topk_weights=weights.numpy())
    logits = torch.randn(2, 3, 8).bfloat16()
    by_logits = experts.forward(1, x.numpy(), router_logits=logits.float().numpy())
    for changes, words in (
        ({"x": x / 0}, "x: expected finite"),
        ({"topk_ids": ids + 2**32}, "topk_ids: expected ids"),
        ({"topk_ids": ids.int() + 3}, "topk_ids: expected ids"),
        ({"topk_weights": weights / 0}, "topk_weights: expected finite"),
        ({"topk_weights": weights[:1]}, "topk_weights: expected leading"),
        ({"topk_weights": None}, "topk_ids with topk_weights"),
        ({"router_logits": torch.zeros(2, 3, 8)}, "router_logits"),
        ({"router_logits": torch.ones(2, 3, 8) / 0, "topk_ids": None, "topk_weights": None}, "expected finite"),
    ):
        with pytest.raises(moe_cluster.InvalidArgumentError, match=words):
            experts.forward(1, **{"x": x, "topk_ids": ids, "topk_weights": weights} | changes)
    assert reference.row_error(experts.forward(1, x.mT.contiguous().mT), experts.forward(1, x)) < 1e-6

    monkeypatch.setattr(local, "check_call", None)
    np.testing.assert_array_equal(experts.forward(1, x, router_logits=logits), by_logits)
    np.testing.assert_array_equal(experts.forward(1, x, topk_ids=ids, topk_weights=weights), usual)
    assert reference.row_error(experts.forward(1, x[0]), block_output(block, x[0].numpy())) < 1e-4
    monkeypatch.undo()
    experts.close()
    with pytest.raises(moe_cluster.CancelledError):
        experts.forward(1, x)


@pytest.mark.skipif(not native.is_built(), reason=native.NOT_BUILT)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_tensors_of_another_float_type_are_cast_as_arrays_are(tmp_path, monkeypatch, dtype):
    write_tiny("olmoe", tmp_path)
    experts, x = moe_cluster.load(tmp_path, [0], dtype="bfloat16", mesh="attn_dp=1"), torch.randn(5, 64).to(dtype)
    with pytest.raises(moe_cluster.InvalidArgumentError, match="values that bfloat16 can hold"):
        experts.forward(0, torch.full((1, 64), 3.4e38))
    usual = experts.forward(0, x.numpy())
    monkeypatch.setattr(local, "check_call", None)
    np.testing.assert_array_equal(experts.forward(0, x).numpy(), usual, strict=True)
