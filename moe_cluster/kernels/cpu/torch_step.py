"""`WholeStep` straight on torch tensors.

A layer's weights flush the caches, so each line of Python between two layers runs several times slower than usual.
"""

import math
import sys
from typing import Any

from moe_cluster.kernels.cpu import openmp
from moe_cluster.kernels.cpu.whole_step import WholeStep


def try_forward(step: WholeStep, most_tokens: int, x: Any, logits: Any, ids: Any, weights: Any) -> Any:
    """Returns None for anything unusual or wrong. The caller then converts or refuses it in the usual way."""
    torch, spec = sys.modules.get("torch"), step.spec
    if torch is None or type(x) is not torch.Tensor or not x.is_cpu:
        return None
    if ids is None and "router" not in step.sources:
        return None
    if x.dtype is not (dtype := getattr(torch, spec.dtype)):
        if x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return None
        y = try_forward(step, most_tokens, x.detach().to(dtype), logits, ids, weights)
        return None if y is None else y.to(x.dtype)
    shape = x.shape
    if (
        shape[-1:] != (step.hidden,)
        or not 0 < (tokens := math.prod(shape[:-1])) <= most_tokens
        or not x.is_contiguous()
    ):
        return None
    routing = None, None, None
    floats = torch.float32, torch.bfloat16
    if logits is not None:
        if ids is not None or weights is not None or not _is_plain(torch, logits, shape, spec.num_experts, floats):
            return None
        logits = logits.float().contiguous()
        routing = logits.data_ptr(), None, None
    elif ids is not None or weights is not None:
        top_k, integers = spec.routing.top_k, (torch.int32, torch.int64)
        if not (_is_plain(torch, ids, shape, top_k, integers) and _is_plain(torch, weights, shape, top_k, floats)):
            return None
        ids = (ids if ids.dtype is torch.int32 else ids.clamp(-2, spec.num_experts).int()).contiguous()
        weights = weights.float().contiguous()
        routing = None, ids.data_ptr(), weights.data_ptr()
    y = torch.empty_like(x)
    is_done = step.call(step.address, tokens, x.data_ptr(), *routing, y.data_ptr(), None, openmp.entry())
    return y if is_done else None


def _is_plain(torch: Any, tensor: Any, like: Any, width: int, dtypes: tuple[Any, ...]) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.shape == (*like[:-1], width)
        and tensor.is_cpu
        and tensor.dtype in dtypes
    )
