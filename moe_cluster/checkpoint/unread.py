"""Settings that moe-cluster does not read, and that may change the answers. The user must say that they do not."""

import json
import logging
import shlex
from collections.abc import Callable, Collection, Mapping

from moe_cluster.checkpoint.config import Config
from moe_cluster.errors import CheckpointError, one_line
from moe_cluster.spec import LayerSpec

log = logging.getLogger(__name__)

EVERY_SETTING = ("",)  # to ignore, where a checkpoint is only compared or copied. No flag can spell it.

Harmless = Callable[[LayerSpec], tuple[object, ...]]  # the values that describe the layer as it is


def _off(spec: LayerSpec) -> tuple[object, ...]:
    return (0,)


# Keys that change an MoE block in some family. A family that does not read one must behave as it says.
_OF_EXPERTS: dict[str, Harmless] = {
    "hidden_act": lambda spec: ("silu", "swish", spec.experts.activation.name),
    "moe_apply_router_weight_on_input": lambda spec: (spec.experts.gates_on == "input",),
    **dict.fromkeys(("swiglu_limit", "swiglu_limits", "swiglu_limits_shared", "swiglu_alpha"), _off),
    **dict.fromkeys(("mlp_gate_softcap", "mlp_up_softcap", "moe_latent_size", "latent_moe_use_norm", "mlp_bias"), _off),
}
_OF_ROUTING: dict[str, Harmless] = {
    "scoring_func": lambda spec: (spec.routing.score,),
    "norm_topk_prob": lambda spec: (
        spec.routing.renormalize or (spec.routing.select_first and spec.routing.score == "softmax"),
    ),
    "routed_scaling_factor": lambda spec: (spec.routing.scale,),
    "n_group": lambda spec: (0, spec.routing.groups),
    "topk_group": lambda spec: (0, spec.routing.top_groups),
    "topk_method": lambda spec: ("noaux_tc",) if spec.routing.selection_bias else ("greedy",),
    "use_expert_bias": lambda spec: (spec.routing.selection_bias,),
    "use_grouped_topk": lambda spec: (True, spec.routing.groups > 1),
    "zero_expert_type": lambda spec: ("identity",),
    "shared_expert_combination_strategy": lambda spec: ("sum",),
    **dict.fromkeys(("moe_router_logit_softcapping", "zero_expert_num", "num_hash_layers", "router_bias"), _off),
}


def keys_of_other_families(config: Config, spec: LayerSpec) -> dict[str, object]:
    """Those that `spec` was made without, and that do not describe it."""
    watched = _OF_EXPERTS if spec.routing.by_client else _OF_EXPERTS | _OF_ROUTING
    found = {}
    for key in watched.keys() - config.asked:
        value = config.get(key)
        items = value if type(value) is list else [value]
        if any(item is not None and item not in watched[key](spec) for item in items):
            found[config.spelling(key)] = value
    return found


class UnknownSettings:
    """Gathers them from all of a model's files, so that one message names them all."""

    def __init__(self, ignored: Collection[str]) -> None:
        self._ignored = ignored
        self._found: dict[str, dict[str, object]] = {}  # by the words that introduce them

    def add(self, where: str, kind: str, settings: Mapping[str, object]) -> None:
        if settings and self._ignored != EVERY_SETTING:
            self._found.setdefault(f"{where}: it has settings {kind}", {}).update(settings)

    def require_ignored(self) -> None:
        left = {key for settings in self._found.values() for key in settings} - set(self._ignored)
        if left:
            flag = f"--ignore-setting {shlex.quote(one_line(','.join(sorted(left))))}"
            remedy = f"they may change the answers. If you know that they do not, add {flag}"
            raise CheckpointError(f"{self._describe(left)}; {remedy}")

    def report(self) -> None:
        if self._found:
            log.warning("%s; they are ignored, as was asked", self._describe(self._ignored))

    def _describe(self, keys: Collection[str]) -> str:
        parts = []
        for introduction, settings in self._found.items():
            if named := [
                f"{json.dumps(key)}: {json.dumps(settings[key]):.60}" for key in sorted(settings) if key in keys
            ]:
                parts.append(f"{introduction} ({', '.join(named)})")
        return "; ".join(parts)
