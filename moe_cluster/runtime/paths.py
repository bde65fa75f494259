"""Which paths could serve a bucket, in the cost model's order."""

from moe_cluster.kernels.xla import XlaKernel
from moe_cluster.layer import Plan
from moe_cluster.planning.chips import slice_of
from moe_cluster.planning.cost import Deployment, Path, candidate_paths, estimate
from moe_cluster.spec import Choices


def rank_paths(plan: Plan, choices: Choices, bucket: int) -> dict[Path, float]:
    """The paths that `choices` allow, best first, each with its estimated time over the best one's."""
    if choices.deterministic:
        return {Path(plan.backend, plan.exchange): 1.0}
    on_tpu, devices = plan.platform == "tpu", list(plan.mesh.devices.flat)
    may_fuse = on_tpu and not isinstance(plan.kernel, XlaKernel) and not choices.fp8_dispatch
    paths = candidate_paths(choices.backend, choices.exchange, plan.shape, may_fuse)
    slice = slice_of(devices[0].device_kind, [tuple(device.coords) for device in devices]) if on_tpu else None
    if slice is None:
        # The cost model knows only TPUs. The interpreter gets no rivals, since its times would mean nothing.
        return dict.fromkeys(paths[:1] if plan.interpreted else paths, 1.0)
    deployment = Deployment(plan.spec, slice, plan.shape, choices.activations)
    seconds = {path: estimate(deployment, path, bucket).seconds for path in paths}
    return {path: seconds[path] / min(seconds.values()) for path in sorted(paths, key=seconds.__getitem__)}


def unchecked_path(plan: Plan, choices: Choices, bucket: int) -> Path:
    """The path to use without a check: one made of XLA's own collectives, unless another was asked for by name."""
    return min(rank_paths(plan, choices, bucket), key=lambda path: path.backend == "fused_ep")
