"""A family: what a kind of model calls its tensors, how it lays them out, and how it routes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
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
    "relu2": Activation("relu2"),
}
_families: dict[str, "Family"] = {}


@dataclass(frozen=True)
class Names:
    """Tensor names, after `layers.N.BLOCK.`. Where there are several, the checkpoint's own is used.

    Spellings that several families share are tried after these (see layout.py). A block of "" is the layer itself,
    and a name that starts with `../` lies beside the block.
    """

    blocks: tuple[str, ...] = ("mlp",)
    routers: tuple[str, ...] = ("gate",)  # with .weight, and .bias if the routing has one
    selection_bias: str = "gate.e_score_correction_bias"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # of `experts.E.`, and the shared one
    # Tensors that hold all experts at once: gate and up together, then down; or all three apart.
    stacks: tuple[tuple[str, ...], ...] = (("experts.gate_up_proj", "experts.down_proj"),)
    transposed: bool | None = False  # these stacks are [E, in, out]; None: their shapes tell
    interleaved: bool = False  # gate and up alternate, instead of gate coming first
    shared: str = "shared_experts"
    shared_gate: str | None = None
    flat: bool = False  # these stacks, down included, are [E * width, hidden]
    latent: tuple[str, str, str] = ("fc1_latent_proj", "latent_norm", "fc2_latent_proj")  # in, norm, out
    output_norms: tuple[str, ...] = ("experts.post_expert_norm.weight",)


def hidden_act(config: Config, key: str = "hidden_act") -> Activation:
    name = config.get(key, "silu")
    if name == "situ":
        return Activation(
            "softcap", config.number("activation_situ_beta"), config.number("activation_situ_linear_beta")
        )
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise config.error(f"{key} is {name!r}; moe-cluster computes {', '.join(_ACTIVATIONS)} and situ")
    return _ACTIVATIONS[name]


def every_layer(config: Config, layer: int) -> bool:
    return True


def no_shared_expert(config: Config) -> int:
    return 0


def usual_form(config: Config, spec: LayerSpec) -> LayerSpec:
    return spec


def num_hidden_layers(config: Config) -> int:
    return config.count("num_hidden_layers")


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
    gated: bool = True
    form: Callable[[Config, LayerSpec], LayerSpec] = usual_form  # sets any other option of the layer
    hidden_key: str = "hidden_size"
    num_layers: Callable[[Config], int] = num_hidden_layers

    def moe_layers(self, config: Config) -> list[int]:
        """Prediction layers are stored after `num_hidden_layers`, and so are left out."""
        return [layer for layer in range(self.num_layers(config)) if self.is_moe(config, layer)]

    def spec(self, config: Config, dtype: ComputeDtype) -> LayerSpec:
        """With default weight formats. Layers may differ, so give it `config.of_layer(layer)`."""
        config = replace(config, defaults=self.defaults)
        try:
            activation, routing = self.activation(config), self.routing(config)
            # A client that routes keeps the rest of the block too.
            shared_width = 0 if routing.by_client else self.shared_width(config)
            width, gated = config.count(self.width_key), self.gated
            spec = LayerSpec(
                hidden=config.count(self.hidden_key),
                num_experts=config.count("num_experts"),
                routing=routing,
                experts=ExpertSpec(width, activation, self.expert_bias, self.gates_on, gated=gated),
                shared=ExpertSpec(shared_width, activation, gated=gated) if shared_width else None,
                shared_gate=bool(shared_width and self.names.shared_gate),
                dtype=dtype,
            )
            return self.form(config, spec)
        except ConfigError as error:
            raise config.error(f"{error}; mend the config") from None


def register_family(model_type: str, family: Family) -> None:
    """Serves models whose config has this `model_type`, in place of any family known by that name."""
    _families[model_type] = family


def find_family(config: Config, built_in: Mapping[str, Family | str]) -> Family:
    """`built_in` may give the reason why a type is not served."""
    model_type = str(config.get("model_type"))
    installed = entry_points(group=ENTRY_POINTS)
    if model_type in _families:
        return _families[model_type]
    if model_type in installed.names:
        return installed[model_type].load()
    if isinstance(family := built_in.get(model_type), str):
        raise config.error(f"{model_type} is not served, because {family}; run its experts in the engine")
    if family:
        return family
    served = (name for name, family in built_in.items() if not isinstance(family, str))
    known = ", ".join(sorted({*served, *_families, *installed.names}))
    how = f"moe_cluster.checkpoint.register_family or a {ENTRY_POINTS} entry point (see docs/models.md)"
    raise config.error(f"unknown architecture {model_type!r}; known: {known}. Add one with {how}")
