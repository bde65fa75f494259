"""Config keys that change an MoE block in some family. A family that does not read one must behave as it says."""

import json
from collections.abc import Callable

from moe_cluster.checkpoint.config import Config
from moe_cluster.spec import LayerSpec

Harmless = Callable[[LayerSpec], tuple[object, ...]]  # the values that describe the layer as it is


def _off(spec: LayerSpec) -> tuple[object, ...]:
    return (0,)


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


def refuse_unread_keys(config: Config, spec: LayerSpec) -> None:
    watched = _OF_EXPERTS if spec.routing.by_client else _OF_EXPERTS | _OF_ROUTING
    for key in sorted(watched.keys() - config.asked):
        value = config.get(key)
        if any(
            item is not None and item not in watched[key](spec) for item in (value if type(value) is list else [value])
        ):
            raise config.error(
                f"{config.spelling(key)} is {json.dumps(value)}, which {config.get('model_type')} does not have, and "
                "which would change its answers; correct the model_type, or remove the key if the model does not use it"
            )
