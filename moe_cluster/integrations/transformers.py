"""A transformers model whose routed experts are elsewhere, and are never loaded here."""

import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.hub import cached_file

from moe_cluster.arrays import is_torchax
from moe_cluster.calls import Experts
from moe_cluster.checkpoint.adapter import IN_A_LAYER, OTHER_TOWERS, is_routed
from moe_cluster.checkpoint.export import NOT_FOR_TRANSFORMERS
from moe_cluster.client import Client
from moe_cluster.errors import CheckpointError, ConfigError, one_line, require_private_names
from moe_cluster.integrations.contract import connect, require_same_layer, routed_experts
from moe_cluster.integrations.download import without_experts
from moe_cluster.integrations.guard import Guard
from moe_cluster.integrations.kept import lacking_kept_experts, read_kept_layers, remote_layers
from moe_cluster.integrations.lora import Adapters, refuse_routed_tensors
from moe_cluster.integrations.overlap import SharedExpert
from moe_cluster.integrations.same_weights import local_folder
from moe_cluster.integrations.widening import widen_dense_layers

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
_BLOCK = re.compile(r"(?:^|\.)(?:layers|blocks)\.(\d+)(?:\.\w+)?$")
_SHARED = re.compile(r"shared_(experts?|mlp)")
_NOT_TEXT = re.compile(r"vis[iu]|audio|mtp|attention")  # JetMoE's attention has experts of its own.
_EXPERT_TENSORS = (
    r"(?<!attention)\.experts\.|\.(block_sparse_moe|mlp)\.(in|out)put_linear\.|\.moe\.(gate|up|down)_proj\."
)


class RemoteExperts(torch.nn.Module):
    """Stands where a block's `experts` stood, with the same call and no weights."""

    def __init__(self, experts: Experts, layer: int) -> None:
        super().__init__()
        self.layer, self._experts = layer, experts
        self.guard: Guard | None = None
        self.shared: SharedExpert | None = None

    @torch.compiler.disable
    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        if is_torchax(hidden_states):  # It may be traced, and the engine's weights then have no values to check.
            checks = self.guard.for_compiled(self.layer) if self.guard else {}
            return self._experts.forward(
                self.layer, hidden_states, topk_ids=top_k_index, topk_weights=top_k_weights, **checks
            )
        if self.guard:
            self.guard.before_layer(self.layer)
        meanwhile = self.shared.run_now if self.shared else None
        return routed_experts(self._experts, self.layer, hidden_states, top_k_index, top_k_weights, meanwhile)

    def extra_repr(self) -> str:
        return f"layer={self.layer}"


class RemoteLlama4Moe(torch.nn.Module):
    """Llama 4's own block hands every expert a scaled copy of every token, so the block is replaced too."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.router, self.experts, self.shared_expert = block.router, block.experts, block.shared_expert

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = self.router(x)
        ids = logits.topk(self.router.top_k, dim=-1).indices
        return self.shared_expert(x) + self.experts(x, ids, scores.gather(-1, ids)), logits


class RemoteJetMoe(torch.nn.Module):
    """JetMoE's own block has no `experts` to replace."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.router, self.experts, self.bias = block.router, block.experts, block.bias

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        logits, ids = self.router.layer(hidden_states).float().topk(self.router.top_k)
        return self.experts(hidden_states, ids, logits.softmax(-1)) + self.bias


_WHOLE_BLOCKS = {"Llama4TextMoe": RemoteLlama4Moe, "JetMoeMoE": RemoteJetMoe}


def from_pretrained(
    name: str | os.PathLike[str],
    experts: Experts | str | Sequence[str],
    *,
    adapter: str | os.PathLike[str] | None = None,
    check_weights: bool = True,
    keep_layers: Iterable[int] = (),
    **options: Any,
) -> Any:
    """`AutoModelForCausalLM.from_pretrained(name, **options)`, with its routed experts computed by `experts`.

    `experts` is a `Client`, an address or several, or what `moe_cluster.load` returns. It must hold the same model.
    `adapter` is a PEFT adapter to load. If it changes routed experts, `experts` must have merged it.
    Without `check_weights` only shapes are compared, as random weights need.
    The experts of `keep_layers` are loaded and computed here, by transformers, which saves those layers' round trips.
    """
    name, experts = os.fspath(name), connect(experts)
    kept = read_kept_layers(keep_layers)
    served, hub = experts.describe(), {key: options[key] for key in _HUB_OPTIONS if key in options}
    with _reading(name):
        given_config = options.pop("config", None)
        config = given_config or _read_config(name, hub)
        stock, config = _model_class(config, name)
        unusual = options.get("variant") or options.get("gguf_file") or options.get("use_safetensors") is False
        files = name if unusual else without_experts(name, kept, **hub) or name
        _leave_experts_unquantised(config, files, hub, kept)
        for key, value in NOT_FOR_TRANSFORMERS.items():
            if getattr(config, key, None) == value:
                delattr(config, key)

    def build_without_experts(model: Any, *arguments: Any, **keywords: Any) -> None:
        stock.__init__(model, *arguments, **keywords)  # on the meta device: nothing is allocated yet
        if not (blocks := moe_blocks(model)):
            raise ConfigError(f"{name} has no MoE layer for moe-cluster to take over")
        remote = remote_layers(blocks, kept)
        for layer in remote:
            require_same_layer(served, layer, _shapes(blocks[layer][1], model.config.get_text_config()))
        replace_experts(model, {layer: RemoteExperts(experts, layer) for layer in remote})
        model.load_adapter = Adapters(model, experts, kept)
        _forget_expert_weights(model)
        require_private_names(model, "_keys_to_ignore_on_load_unexpected", library="'transformers>=5.27,<6'")
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _EXPERT_TENSORS}

    # A subclass under the stock name, by which transformers looks up its key mappings. Nothing global is patched.
    weightless: Any = type(
        stock.__name__, (stock,), {"__init__": build_without_experts, "__module__": stock.__module__}
    )
    wants_report = options.pop("output_loading_info", False)
    with _reading(name):
        model, report = weightless.from_pretrained(files, config=config, output_loading_info=True, **options)
    if missing := next(filter(is_routed, sorted(report["missing_keys"])), None):
        raise lacking_kept_experts(name, missing)
    _require_shared_experts_decoded(name, report["unexpected_keys"], moe_blocks(model))
    model.__class__, model.name_or_path, model.config.name_or_path = stock, name, name
    blocks = {layer: block for layer, (_, block) in moe_blocks(model).items() if layer not in kept}
    for block in blocks.values():
        del block.experts.gate_up_proj, block.experts.down_proj
    if adapter is not None:
        with _reading(os.fspath(adapter)):
            model.load_adapter(os.fspath(adapter))
    widen_dense_layers(model)
    if isinstance(experts, Client):
        overlap_shared_experts(model)
    guard = Guard(model, blocks, experts, model.load_adapter, kept) if check_weights else None
    if guard:
        folder = local_folder(files, **hub)
        with tempfile.TemporaryDirectory() as scratch:
            if given_config:
                given_config.save_pretrained(scratch)
            guard.check_start(served, name, folder, Path(scratch) if given_config else folder)
        model.load_adapter.on_load = guard.invalidate
    for module in model.modules():
        if isinstance(module, RemoteExperts):
            module.guard = guard
        if any(isinstance(inner, RemoteExperts) for inner in module.modules()):
            module.register_load_state_dict_pre_hook(partial(_refuse_state_dict, guard))
            if isinstance(module, transformers.PreTrainedModel):
                module.save_pretrained = _refuse_to_save
    return (model, report) if wants_report else model


def check_now(model: torch.nn.Module, strictly: bool = False) -> None:
    """Makes the checks of a model's next pass, so that a server can fail at its start.

    `strictly` refuses a service on a quantised copy too, if any tensor of the engine's differs from that copy's.
    """
    guard = next(module.guard for module in model.modules() if isinstance(module, RemoteExperts))
    if guard:
        guard.check(strictly)


def overlap_shared_experts(model: torch.nn.Module) -> None:
    """Each runs while its layer's rows are away. Some families keep it beside the block, and not in it."""
    for name, block in moe_blocks(model).values():
        if isinstance(block.experts, RemoteExperts):
            near = [*block.named_children(), *model.get_submodule(name.rpartition(".")[0]).named_children()]
            if shared := next((module for name, module in near if _SHARED.fullmatch(name)), None):
                block.experts.shared = SharedExpert(shared, block)


def load_tokenizer(name: str) -> Any:
    with _reading(name):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def moe_blocks(model: torch.nn.Module) -> dict[int, tuple[str, Any]]:
    """The name and module of each block that has routed experts, by layer."""
    return {layer: (name, block) for layer, name, block in _find_blocks(model)}


def replace_experts(model: torch.nn.Module, replacements: dict[int, torch.nn.Module]) -> None:
    """Each replacement is called with hidden states, expert ids and weights."""
    for layer, name, block in list(_find_blocks(model)):
        if layer not in replacements:
            continue
        block.experts = replacements[layer]
        if whole := _WHOLE_BLOCKS.get(type(block).__name__):
            model.set_submodule(name, whole(block))


def _find_blocks(model: torch.nn.Module) -> Iterator[tuple[int, str, Any]]:
    """A layer comes twice if an encoder and a decoder share its weights."""
    for name, module in model.named_modules():
        has_experts = hasattr(module, "experts") or type(module).__name__ in _WHOLE_BLOCKS
        if has_experts and (match := _BLOCK.search(name)) and not _NOT_TEXT.search(name):
            yield int(match[1]), name, module


def _forget_expert_weights(model: torch.nn.Module) -> None:
    """While loading, some models tie their experts' weights, and some initialise them through their block."""
    for module in model.modules():
        if isinstance(module, RemoteExperts):
            module.gate_up_proj = module.down_proj = torch.empty(0)
        for name in list(getattr(module, "all_tied_weights_keys", ())):
            if re.search(_EXPERT_TENSORS, name):
                del module.all_tied_weights_keys[name]


def _read_config(name: str, hub: Mapping[str, object]) -> Any:
    values, _ = transformers.PreTrainedConfig.get_config_dict(name, **hub)
    if values.get("model_type") == "kimi_k2":  # DeepSeek-V3 under a name that transformers does not know
        return transformers.DeepseekV3Config.from_dict(values | {"model_type": "deepseek_v3"})
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)


def _model_class(config: Any, name: str) -> tuple[Any, Any]:
    """A model that also sees images is loaded as its text model where `AutoModelForCausalLM` can, and else whole."""
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)], config
        raise ConfigError(f"transformers has no causal language model for {name} ({config.model_type})")
    stock = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if stock.config_class is not config.sub_configs.get("text_config"):
        return stock, config
    text = config.get_text_config()
    if hasattr(config, "quantization_config"):
        text.quantization_config = config.quantization_config
    return stock, text


def _leave_experts_unquantised(config: Any, name: str, hub: Mapping[str, object], kept: Collection[int]) -> None:
    """transformers' quantisers would rebuild the experts, or ask for a GPU or a package on their account."""
    settings = getattr(config, "quantization_config", None)
    if not isinstance(settings, dict):
        if not cached_file(name, "hf_quant_config.json", _raise_exceptions_for_missing_entries=False, **hub):
            return
        settings = config.quantization_config = {"quant_method": "modelopt"}
    dtypes = dict(_stored_dtypes(name, hub))
    _require_kept_experts_readable(name, dtypes, kept)
    stored = (key for key, dtype in dtypes.items() if dtype not in ("F32", "F16", "BF16", "I64", "BOOL"))
    not_kept = "".join(rf"(?!.*\b(?:layers|blocks)\.{layer}\.)" for layer in kept)
    quantised = next((key for key in stored if not re.match(rf"{not_kept}.*(?:{_EXPERT_TENSORS})", key)), None)
    method = settings.get("quant_method")
    if quantised is None:
        del config.quantization_config
    elif method and method not in AUTO_QUANTIZER_MAPPING and method != "bitsandbytes":
        # transformers would only warn, and then take the codes for weights.
        raise ConfigError(
            f"{name}: {quantised} is quantised by {method}, which transformers does not read; use vLLM as the engine, "
            "or give from_pretrained a checkpoint of the model whose other weights it reads"
        )
    elif method in ("fp8", "mxfp8"):
        plain = settings.get("modules_to_not_convert") or ["lm_head"]
        settings["modules_to_not_convert"] = [*plain, rf"{not_kept}.*\.experts"]
    elif method == "compressed-tensors":
        settings["ignore"] = [*(settings.get("ignore") or ()), rf"re:{not_kept}.*\.experts.*"]


def _require_kept_experts_readable(name: str, tensors: Iterable[str], kept: Collection[int]) -> None:
    for key in tensors:
        layer = IN_A_LAYER.search(key)
        if key.endswith("weight_global_scale") and is_routed(key) and layer and int(layer[1]) in kept:
            cause = f"transformers would leave out {key}, and answer wrongly"
            raise ConfigError(f"{name}: layer {layer[1]} cannot be kept, since {cause}; leave it to the service")


def _require_shared_experts_decoded(name: str, unused: Iterable[str], layers: Collection[int]) -> None:
    """transformers takes the codes for weights, if it has renamed a module that the settings name."""
    for key in sorted(unused):
        layer = IN_A_LAYER.search(key)
        is_ours = layer and int(layer[1]) in layers and not OTHER_TOWERS.search(key)
        if is_ours and re.search(r"share\w*\.\w+\.weight_(scale|packed)$", key):
            remedy = "give from_pretrained the float checkpoint that it was made from"
            raise ConfigError(f"{name}: transformers has left out {key}, and would answer wrongly; {remedy}")


def _stored_dtypes(name: str, hub: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    index = cached_file(name, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False, **hub)
    for file in set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else ["model.safetensors"]:
        with safe_open(cached_file(name, file, **hub), "pt") as tensors:
            yield from ((key, tensors.get_slice(key).get_dtype()) for key in tensors.keys())  # noqa: SIM118


def _shapes(block: Any, config: Any) -> dict[str, object]:
    def setting(*keys: str) -> Any:
        owners = config, getattr(config, "ffn_config", None)
        return next(filter(None, (getattr(owner, key, None) for key in keys for owner in owners)), None)

    tensors = dict(block.named_parameters())
    names = "experts.down_proj", "experts.mlp.w2", "output_linear.weight"
    if (down := next((tensors[name] for name in names if name in tensors), None)) is None:
        raise ConfigError(f"moe-cluster does not know how {type(block).__name__} holds its experts")
    hidden = setting("moe_latent_size", "moe_hidden_size", "hidden_size")
    count = len(down) if down.ndim == 3 else block.experts.num_experts
    shapes = {"hidden": hidden, "num_experts": count, "width": down.numel() // (count * hidden)}
    top_k = setting("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
    return shapes | ({"top_k": top_k} if isinstance(top_k, int) else {})


def _refuse_state_dict(guard: Guard | None, _: Any, state_dict: Mapping[str, Any], *__: Any) -> None:
    """It runs before any tensor is copied. PEFT loads adapters this way, and would pass over those for the experts."""
    refuse_routed_tensors(state_dict)
    if guard:
        guard.invalidate()


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise ConfigError(
        "this model's routed experts are not in this process, so the checkpoint would lack them; have transformers "
        "itself load what the service holds now, with any adapter; give that model "
        "`load_state_dict(model.state_dict(), strict=False)`, and save it"
    )


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (ImportError, OSError, ValueError) as error:
        raise CheckpointError(f"{name}: transformers cannot load it: {one_line(error)}") from error
