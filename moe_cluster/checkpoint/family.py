"""A family: what a kind of model calls its tensors, how it lays them out, and how it routes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any

from moe_cluster.checkpoint.config import Config
from moe_cluster.errors import ConfigError
from moe_cluster.spec import Activation, ComputeDtype, ExpertSpec, GatesOn, LayerSpec, Routing

ENTRY_POINTS = "moe_cluster.families"
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation("silu")),
    **dict.fromkeys(("gelu", "gelu_python"), Activation("gelu")),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), Activation("gelu_tanh")),
}
_families: dict[str, "Family"] = {}


@dataclass(frozen=True)
class Names:
    """Tensor names, after `layers.N.BLOCK.`. Where there are several, the checkpoint's own is used."""

    blocks: tuple[str, ...] = ("mlp",)
    routers: tuple[str, ...] = ("gate",)  # with .weight, and .bias if the routing has one
    selection_bias: str = "gate.e_score_correction_bias"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # of `experts.E.`, and the shared one
    stacks: tuple[tuple[str, str], ...] = (("experts.gate_up_proj", "experts.down_proj"),)  # of all experts at once
    transposed: bool = False  # float stacks are [E, in, out]
    interleaved: bool = False  # gate and up alternate, instead of gate coming first
    shared: str = "shared_experts"
    shared_gate: str | None = None


def hidden_act(config: Config) -> Activation:
    name = config.get("hidden_act", "silu")
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise config.error(f"hidden_act is {name!r}; moe-cluster computes {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def every_layer(config: Config, layer: int) -> bool:
    return True


def no_shared_expert(config: Config) -> int:
    return 0


@dataclass(frozen=True)
class Family:
    routing: Callable[[Config], Routing]
    names: Names = Names()
    width_key: str = "moe_intermediate_size"
    shared_width: Callable[[Config], int] = no_shared_expert
    is_moe: Callable[[Config, int], bool] = every_layer
    activation: Callable[[Config], Activation] = hidden_act
    expert_bias: bool = False
    gates_on: GatesOn = "output"
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that a config may leave out

    def moe_layers(self, config: Config) -> list[int]:
        """Prediction layers are stored after `num_hidden_layers`, and so are left out."""
        return [layer for layer in range(config.count("num_hidden_layers")) if self.is_moe(config, layer)]

    def spec(self, config: Config, dtype: ComputeDtype) -> LayerSpec:
        """With default weight formats."""
        try:
            activation, shared_width = self.activation(config), self.shared_width(config)
            return LayerSpec(
                hidden=config.count("hidden_size"),
                num_experts=config.count("num_experts"),
                routing=self.routing(config),
                experts=ExpertSpec(config.count(self.width_key), activation, self.expert_bias, self.gates_on),
                shared=ExpertSpec(shared_width, activation) if shared_width else None,
                shared_gate=bool(shared_width and self.names.shared_gate),
                dtype=dtype,
            )
        except ConfigError as error:
            raise config.error(f"{error}; mend the config") from None


def register_family(model_type: str, family: Family) -> None:
    """Serves models whose config has this `model_type`, in place of any family known by that name."""
    _families[model_type] = family


def find_family(config: Config, built_in: Mapping[str, Family]) -> Family:
    model_type = str(config.get("model_type"))
    installed = entry_points(group=ENTRY_POINTS)
    if model_type in _families:
        return _families[model_type]
    if model_type in installed.names:
        return installed[model_type].load()
    if model_type in built_in:
        return built_in[model_type]
    known = ", ".join(sorted({*built_in, *_families, *installed.names}))
    how = f"moe_cluster.checkpoint.register_family or a {ENTRY_POINTS} entry point (see docs/models.md)"
    raise config.error(f"unknown architecture {model_type!r}; known: {known}. Add one with {how}")
