"""Keeps a transformers model from running unless it and its experts are two halves of one model.

Either half can change after loading: by `load_state_dict`, a write to a weight, PEFT's switches, an update or a pin. So
every pass begins with a quick look at both, and whatever has changed is checked again.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from moe_cluster.calls import Description, Experts, TensorSample, digest_model, router_fingerprint
from moe_cluster.checkpoint.adapter import is_routed
from moe_cluster.checkpoint.origin import sample_router
from moe_cluster.client import Client
from moe_cluster.client.sameness import StoredExperts, compare_samples
from moe_cluster.errors import ConfigError, WeightsChangedError
from moe_cluster.integrations.contract import require_same_layer
from moe_cluster.integrations.kept import served_too
from moe_cluster.integrations.lora import Adapters
from moe_cluster.integrations.same_weights import (
    activations_in,
    require_real_weights,
    require_same_checkpoint,
    require_same_tensors,
    sample_of,
)

_ROUTERS = re.compile(r"(router|gate)(\.(gate|layer|classifier|proj|wg))?\.weight")
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module)(?=\.)")
_WATCHED_VALUES = 8  # of each weight
_HEAD = "lm_head.weight"  # It can be trained in the engine, since its gradient passes no experts.
_UNCHECKED = "give from_pretrained check_weights=False"
_REMEDY = (
    "both need one checkpoint: `update` the service to it, and load all but its routed experts here, with "
    f"load_state_dict or from_pretrained. If the engine's own edits are meant, {_UNCHECKED}"
)


class Guard:
    def __init__(
        self, model: Any, blocks: Mapping[int, Any], experts: Experts, adapters: Adapters, kept: Collection[int]
    ) -> None:
        """`blocks` are the MoE blocks whose experts are elsewhere, by layer. The engine has those of `kept`."""
        self._kept = kept
        self._kept_as: tuple[object, list[TensorSample]] = (None, [])  # at the start: in the service, and here
        self._weights_digests: dict[int, str] = {}  # of the service's layers, when they were last checked
        self._model = model
        self._blocks = blocks
        self._experts = experts
        self._adapters = adapters
        self._first_layer = min(blocks)
        self._watched: list[list[torch.Tensor]] = []
        self._checked: object = None  # what the quick look showed when the two halves were last seen to belong together
        self._digest = ""  # of the service's model then
        self._samples: list[TensorSample] = []  # of the engine's weights then
        self._stored_experts: dict[int, str] = {}  # and of the service's experts
        self._activations: dict[int, dict[str, object]] = {}  # by layer, as the engine's config has them
        self._excused: set[str] = set()  # tensors in which a quantised copy differed from the start

    def check_start(self, served: Description, name: str, folder: Path | None, config_folder: Path | None) -> None:
        """Against the checkpoint that has just been loaded. An adapter may still follow."""
        self._activations = activations_in(config_folder, self._blocks)
        self._check_layers(served)
        self._samples, self._stored_experts = self._take_samples(), self._stored_in(served)
        self._kept_as = self._kept_in(served), [sample for sample in self._samples if is_routed(sample.name)]
        if require_same_checkpoint(
            served, [*self._blocks, *served_too(served, self._kept)], self._samples, name, folder
        ):
            self._excused = set(compare_samples(self._samples, served.origin.samples, routers_only=False).different)

    def invalidate(self) -> None:
        self._checked = None

    def before_layer(self, layer: int) -> None:
        is_same_service = self._served_digest() == self._digest
        if layer == self._first_layer and not (is_same_service and self._look() == self._checked):
            self.check()
        elif not is_same_service:
            raise WeightsChangedError(
                f"the experts changed in the middle of a pass, before layer {layer}; run it again"
            )

    def for_compiled(self, layer: int) -> dict[str, Any]:
        """Keywords for a call that is compiled into a program, and so must go on meeting the experts of today."""
        digest = self._weights_digests.get(layer)

        def require(served: str) -> None:
            if served != digest:
                raise WeightsChangedError(f"the experts of layer {layer} have changed; load and shard the model again")

        if isinstance(self._experts, Client):
            return {"on_reply": lambda receipt: require(receipt.weights_digest)}
        require(self._experts.describe().layer(layer).weights_digest)
        return {}

    def check(self, strictly: bool = False) -> None:
        """Raises `ConfigError`, or accepts the two halves as they are now."""
        self._checked = None
        served = self._experts.describe()
        self._adapters.require_as_served(served)
        self._check_layers(served)
        samples, stored = self._take_samples(), self._stored_in(served)
        self._check_kept(served, samples)
        has_other_experts = strictly or stored != self._stored_experts
        excused = () if strictly else self._excused if has_other_experts else {*self._excused, _HEAD}
        compared = [sample for sample in samples if sample.name not in excused]
        if has_other_experts or compare_samples(compared, self._samples, routers_only=False).different:
            require_same_tensors(served, compared, f"the engine's weights are not those of {served.model}", _REMEDY)
        self._samples, self._stored_experts = samples, stored
        if isinstance(self._experts, Client) and not self._is_pinned_to(served):
            self._experts.pin()
            return self.check()  # The service may have changed again meanwhile.
        self._watch()
        self._checked, self._digest = self._look(), self._served_digest()
        self._weights_digests = {info.layer: info.weights_digest for info in served.layers}
        return None

    def _check_kept(self, served: Description, samples: list[TensorSample]) -> None:
        there, here = self._kept_as
        if self._kept_in(served) != there or compare_samples(samples, here, routers_only=False).different:
            raise ConfigError(
                f"the engine keeps the experts of layers {sorted(self._kept)}, and they may no longer be those of "
                f"{served.origin}; call from_pretrained again, with that checkpoint"
            )

    def _kept_in(self, served: Description) -> object:
        """A service that lacks a kept layer cannot say whether an update has changed it, so any update counts."""
        held = {info.layer: info.experts_digest for info in served.layers}
        return [held.get(layer, (served.model_digest, served.model_fingerprint)) for layer in self._kept]

    def _is_pinned_to(self, served: Description) -> bool:
        return self._served_digest() == digest_model({info.layer: info.weights_digest for info in served.layers})

    def _served_digest(self) -> str:
        experts = self._experts
        return experts.pinned_digest if isinstance(experts, Client) else experts.describe().model_digest

    def _watch(self) -> None:
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for name, weight in self._model.state_dict(keep_vars=True).items():
            is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.numel() >= _WATCHED_VALUES
            if is_plain and (sample := sample_of(name, weight)) and sample.name != _HEAD:
                by_device.setdefault(weight.device, []).append(weight)
        self._watched = list(by_device.values())
        self._adapters.watch()

    def _look(self) -> object:
        """A few values from all over each weight. No view is kept, since it would hold a weight that has moved."""
        with torch.no_grad():
            values = [
                torch.cat(
                    [one.as_strided((_WATCHED_VALUES,), (one.numel() // _WATCHED_VALUES,)) for one in own]
                ).tolist()
                for own in self._watched
            ]
        return values, self._adapters.switches()

    def _take_samples(self) -> list[TensorSample]:
        named = ((_PEFT_WRAPPERS.sub("", name), weight) for name, weight in self._model.state_dict().items())
        return [
            sample for name, weight in named if isinstance(weight, torch.Tensor) and (sample := sample_of(name, weight))
        ]

    def _stored_in(self, served: Description) -> dict[int, str]:
        return {layer: StoredExperts.of(served.layer(layer).checkpoint_digest).digest for layer in self._blocks}

    def _check_layers(self, served: Description) -> None:
        """Their activations, and their routers, which both sides hold."""
        require_real_weights(served, _UNCHECKED)
        for layer, activation in self._activations.items():
            require_same_layer(served, layer, activation)
        for layer, block in self._blocks.items():
            named = ((_PEFT_WRAPPERS.sub("", f".{name}")[1:], weight) for name, weight in block.named_parameters())
            weight = next((weight for name, weight in named if _ROUTERS.fullmatch(name)), None)
            # Some routers are small networks, of which the service holds nothing. An offloaded one is not here.
            if weight is None or weight.is_meta or weight.itemsize == 1:
                continue
            values = weight.detach().float().cpu().numpy()
            fingerprint = router_fingerprint(values)
            if fingerprint == served.layer(layer).router_fingerprint:
                continue
            # float16 has rounded the values a second time, and PEFT keeps an adapter apart from them.
            may_differ = torch.float16 in (weight.dtype, self._model.dtype) or self._adapters.has_served(served)
            verdict = compare_samples([sample_router(layer, values)], served.origin.samples, routers_only=True)
            if not (may_differ and verdict.compared and not verdict.different):
                require_same_layer(served, layer, {"router_fingerprint": fingerprint})
