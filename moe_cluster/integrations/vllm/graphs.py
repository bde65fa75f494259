"""CUDA graphs, with our calls between their pieces. A graph that held a call would replay its first answer for ever."""

import functools
from typing import Any

from vllm.compilation.breakable_cudagraph import is_breakable_cudagraph_enabled
from vllm.config import CUDAGraphMode

from moe_cluster.errors import InternalError, require_private_names
from moe_cluster.integrations.vllm import BREAKABLE_GRAPHS, REQUIREMENT
from moe_cluster.integrations.vllm.method import ClusterMethod
from moe_cluster.integrations.vllm.settings import log


def keep_only_pieces(config: Any) -> None:
    """`config` is a `VllmConfig`."""
    compilation = config.compilation_config
    if compilation.cudagraph_mode == CUDAGraphMode.NONE:
        return
    if is_breakable_cudagraph_enabled():
        compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE
    else:
        log.warning(
            "moe-cluster switches CUDA graphs off: without %s=1, a replay would skip its calls", BREAKABLE_GRAPHS
        )
        compilation.cudagraph_mode = CUDAGraphMode.NONE


def guard_steps() -> None:
    """From now on, a step that has skipped a layer's call raises, before any token is sampled from it."""
    from vllm.v1.worker.gpu_worker import Worker  # The CPU's worker is a subclass.

    require_private_names(Worker, "execute_model", library=REQUIREMENT)
    stock = Worker.execute_model
    if hasattr(stock, "is_guarded"):
        return

    @functools.wraps(stock)
    def execute_model(worker: Any, scheduled: Any, *rest: Any, **options: Any) -> Any:
        layers = worker.vllm_config.compilation_config.static_forward_context.values()
        methods = [layer.routed_experts.quant_method for layer in layers if hasattr(layer, "routed_experts")]
        before = {method: method.calls for method in methods if isinstance(method, ClusterMethod)}
        output = stock(worker, scheduled, *rest, **options)
        skipped = [method.number for method, calls in before.items() if method.calls == calls]
        if skipped and scheduled.total_num_scheduled_tokens:
            raise InternalError(
                f"this step did not call moe-cluster in layers {skipped}, so a CUDA graph has replayed stale answers; "
                "start vLLM with --enforce-eager"
            )
        return output

    execute_model.is_guarded = True  # type: ignore[attr-defined]
    Worker.execute_model = execute_model
