"""`WholeStep` straight on torch tensors.

A layer's weights flush the caches, so each line of Python between two layers runs several times slower than usual.
"""

import math
import sys
from typing import Any

from moe_cluster.kernels.cpu import openmp
from moe_cluster.kernels.cpu.whole_step import WholeStep


def try_forward(step: WholeStep, most_tokens: int, x: Any, ids: Any = None, weights: Any = None) -> Any:
    """Returns None for anything unusual or wrong. The caller then converts or refuses it in the usual way."""
    torch, spec = sys.modules.get("torch"), step.spec
    if torch is None or type(x) is not torch.Tensor or x.dtype is not getattr(torch, spec.dtype) or not x.is_cpu:
        return None
    shape = x.shape
    if (
        shape[-1:] != (spec.hidden,)
        or not 0 < (tokens := math.prod(shape[:-1])) <= most_tokens
        or not x.is_contiguous()
    ):
        return None
    routes = None, None
    if ids is not None or weights is not None:
        wanted = (*shape[:-1], spec.routing.top_k)
        if not all(type(t) is torch.Tensor and t.shape == wanted and t.is_cpu for t in (ids, weights)):
            return None
        if ids.dtype not in (torch.int32, torch.int64) or weights.dtype not in (torch.float32, torch.bfloat16):
            return None
        ids = (ids if ids.dtype is torch.int32 else ids.clamp(-2, spec.num_experts).int()).contiguous()
        weights = weights.float().contiguous()
        routes = ids.data_ptr(), weights.data_ptr()
    y = torch.empty_like(x)
    return (
        y if step.call(step.address, tokens, x.data_ptr(), None, *routes, y.data_ptr(), None, openmp.entry()) else None
    )
