"""Lets `load` use the xla kernel when the TPU's compiler rejects the Pallas one. A service checks far more."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from moe_cluster.errors import one_line
from moe_cluster.kernels.select import is_pallas
from moe_cluster.kernels.xla import XlaKernel
from moe_cluster.planning.cost import Path
from moe_cluster.runtime.programs import Programs
from moe_cluster.runtime.sharding import Sharding

log = logging.getLogger(__name__)


def settle_kernel(sharding: Sharding, programs: Programs, paths: Mapping[int, Path]) -> None:
    """Gives every layer the xla kernel, unless Pallas can serve them all on these paths, by bucket.

    Each kernel packs weights its own way, so this comes before any are loaded.
    """
    plans = [sharding.plans[layer] for layer in sharding.distinct_layers]
    if not any(is_pallas(plan.kernel) for plan in plans):
        return
    if why := _why_not_pallas(sharding, programs, paths):
        log.warning("the slower xla kernel serves, because %s", why)
        kernel = XlaKernel(name=f"xla (because {why})")
        replaced = {plan.spec: replace(plan, kernel=kernel) for plan in plans}
        sharding.plans.update({layer: replaced[plan.spec] for layer, plan in sharding.plans.items()})
        programs.clear()


def _why_not_pallas(sharding: Sharding, programs: Programs, paths: Mapping[int, Path]) -> str | None:
    for layer in sharding.distinct_layers:
        plan = sharding.plans[layer]
        if not is_pallas(plan.kernel):
            return f"pallas cannot decode layer {layer}'s {plan.spec.experts.formats}"
        for bucket, path in paths.items():
            try:
                programs.get(layer, bucket, "topk", path)
            except Exception as error:  # Lowering, Mosaic and XLA each raise kinds of their own.
                return f"pallas did not compile for layer {layer} at {bucket} tokens: {one_line(error)[:200]}"
    return None
