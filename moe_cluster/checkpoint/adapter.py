"""Opens a PEFT LoRA, and finds the stored matrix that each of its tensors changes.

A tensor for an MoE block is either applied exactly or refused. The others, such as attention's, are the engine's.
"""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import xxhash

from moe_cluster.checkpoint.config import Config, read_json
from moe_cluster.checkpoint.family import Names
from moe_cluster.checkpoint.layout import StoredExpert, StoredLayer
from moe_cluster.checkpoint.matrices import Grid
from moe_cluster.checkpoint.merging import Changes, LowRank, Term
from moe_cluster.checkpoint.store import Store, open_store
from moe_cluster.checkpoint.tensors import Tensor, Tensors
from moe_cluster.errors import CheckpointError, ConfigError
from moe_cluster.spec import LayerSpec

log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MERGE_IT = "merge it with PEFT's merge_and_unload, and serve the result"
_FLOATS = ("F32", "F16", "BF16")
_PIECE = 16 << 20  # bytes that are hashed at a time
_B_LAYOUT, _UNSLOTH_DETAIL = "lora_B_layout", "unsloth_fused_expert_lora"
_AS_PEFT, _BY_EXPERT = "rank_major", "grouped_by_expert"

IN_A_LAYER = re.compile(r"(?:^|\.)(?:layers|blocks)\.(\d+)\.(.*)")
OTHER_TOWERS = re.compile(r"mtp|nextn|draft|vis[iu]|audio|speech|talker|encoder")
_FACTOR = re.compile(r"(.*?)((?:\.base_layer)*)\.lora_([AB])\.weight")
_ROUTED = re.compile(r"(?:^|(?<!attention)\.)(?:experts|(?:block_sparse_moe|mlp)\.(?:in|out)put_linear)\.")
# Names that only an MoE block has. One under an unknown block's name is then refused, and not ignored.
_LIKE_A_BLOCKS = re.compile(
    r"(^|(?<!attention)\.)(experts|router|shared_experts?)\.|^(?!\w*att(n|ention))\w+\.(gate|shared_\w+)\."
)
_ROUTERS = ("gate", "router", "router.layer")
_PROJECTIONS = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}

# Settings that are applied, or that only say which tensors there are or how they were trained.
_APPLIED = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
_UNDERSTOOD = {
    *(*_APPLIED, "peft_type", "init_lora_weights"),
    *(_B_LAYOUT, _UNSLOTH_DETAIL, "unsloth_training_method", "unsloth_load_in_4bit"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "trainable_token_indices", "ensure_weight_tying", "lora_dropout", "eva_config"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "base_model_revision", "base_model_commit_hash"),
}
# These make an adapter something other than a product of two matrices, to be added.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "alora_invocation_tokens"),
    *("layer_replication", "arrow_config", "kasa_config", "monteclora_config", "nvfp4_merge_aware"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")  # The others change the base weights.


def is_routed(name: str) -> bool:
    """Whether a tensor of this name is for routed experts. JetMoE's attention has experts of its own."""
    return bool(_ROUTED.search(name))


class Adapter:
    """It can be sent to a host."""

    def __init__(self, store: Store) -> None:
        values = read_json(store, CONFIG)
        if values is None:
            raise CheckpointError(
                f"{store.where(CONFIG)}: no such file; give the folder that PEFT saved the adapter in"
            )
        if store.size(WEIGHTS) is None:
            raise CheckpointError(f"{store.where(WEIGHTS)}: no such file; save the adapter as safetensors")
        self.config, self.tensors = Config(values, store.where(CONFIG)), Tensors(store, WEIGHTS)
        # By layer, each tensor under its name within the layer. Those of no layer are under -1.
        self.layers: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name in self.tensors.files:
            found = IN_A_LAYER.search(name)
            if not OTHER_TOWERS.search(name[: found.start()] if found else name):
                self.layers[int(found[1]) if found else -1][found[2] if found else name] = self.tensors[name]

    @classmethod
    def open(cls, name: str, token: str | bool | None = None) -> "Adapter":
        """`name` is a folder, an fsspec URL or a Hugging Face name."""
        return cls(open_store(name, None, token, CONFIG))

    @property
    def routed_layers(self) -> list[int]:
        """Those whose routed experts it changes."""
        return sorted(layer for layer, tensors in self.layers.items() if any(map(is_routed, tensors)))

    @property
    def is_for_engines_too(self) -> bool:
        return not all(is_routed(name) for tensors in self.layers.values() for name in tensors)

    def digest(self) -> str:
        """Of every byte of its tensors, and of the settings that say how to apply them. It reads the whole file."""
        settings = {key: self.config.get(key) or None for key in _APPLIED}
        digest = xxhash.xxh3_64(json.dumps([settings, self.b_layouts()], sort_keys=True).encode())
        for name in sorted(self.tensors.files):
            tensor = self.tensors[name]
            digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        store, end = self.tensors.store, self.tensors.store.size(WEIGHTS) or 0
        for start in range(min((self.tensors[name].start for name in self.tensors.files), default=end), end, _PIECE):
            digest.update(store.read(WEIGHTS, start, min(start + _PIECE, end)))
        return digest.hexdigest()

    def b_layouts(self) -> dict[str, object]:
        """How Unsloth says that it packed `lora_B`, by fused parameter. An entry for "" stands for all others."""
        layouts: dict[str, object] = {}
        for source in (self.config.get("auto_mapping"), self.config.values):
            if not isinstance(source, dict):
                continue
            if source.get("unsloth_fixed") and self.config.get("target_parameters"):
                layouts[""] = None  # It has used both layouts without saying which.
            if _B_LAYOUT in source:
                layouts[""] = source[_B_LAYOUT]
            try:
                parameters = source.get(_UNSLOTH_DETAIL, {}).get("parameters", {})
                layouts |= {name: entry[_B_LAYOUT] for name, entry in parameters.items()}
            except (AttributeError, KeyError, TypeError):
                raise self.config.error(f"{_UNSLOTH_DETAIL} must give each parameter's {_B_LAYOUT}") from None
        return layouts

    def is_b_by_expert(self, parameter: str) -> bool:
        layouts = self.b_layouts()
        layout = layouts.get(parameter, layouts.get("", _AS_PEFT))
        if layout not in (_AS_PEFT, _BY_EXPERT):
            raise self.config.error(
                f"Unsloth saved this adapter, and its lora_B layout for {parameter} is {layout or 'not recorded'}; "
                f'add "{_B_LAYOUT}": "{_BY_EXPERT}", as Unsloth packed it from February 2026 to 2026.9.5, or '
                f'"{_AS_PEFT}" if it was trained with UNSLOTH_MOE_LORA_MERGED=1 or by PEFT\'s own forward'
            )
        return layout == _BY_EXPERT

    def changes(self, base: Tensors, names: Names, layer: int, stored: StoredLayer, spec: LayerSpec) -> Changes:
        matcher = _Matcher(self, base, names, stored, spec, Changes())
        matcher.match(self.layers.get(layer, {}))
        return matcher.changes

    def require_plain_lora(self) -> None:
        config = self.config
        refused = [key for key in _VARIANTS if config.get(key)]
        if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
            refused.insert(0, "init_lora_weights")
        if config.get("peft_type") != "LORA":
            refused = ["peft_type"]
        if refused:
            settings = " and ".join(f"{key} is {json.dumps(config.get(key))}" for key in refused)
            raise config.error(f"{settings}, and moe-cluster applies only a plain LoRA; {_MERGE_IT}")

    def unknown_settings(self) -> dict[str, object]:
        """One that is off is taken to change nothing."""
        return {key: value for key, value in self.config.values.items() if value and key not in _UNDERSTOOD}

    def rank_and_scale(self, target: str) -> tuple[int, float]:
        """`target` is a module or parameter as PEFT names it. The first pattern that matches it holds."""

        def setting(patterns: str, usual: str) -> Config:
            try:
                given = self.config.get(patterns) or {}
                found = (value for key, value in given.items() if re.match(rf"(.*\.)?({key})$", target))
                return replace(self.config, values={usual: next(found, self.config.get(usual, 8))})
            except (AttributeError, re.error):
                raise self.config.error(f"{patterns} must map regular expressions to numbers") from None

        rank, alpha = (
            setting("rank_pattern", "r").count("r"),
            setting("alpha_pattern", "lora_alpha").number("lora_alpha"),
        )
        if rank < 1:
            raise self.config.error(f"r is {rank}; set it to the rank that the adapter was trained with")
        return rank, alpha / (math.sqrt(rank) if self.config.flag("use_rslora") else rank)


def choose_adapter(
    named: str | None, token: str | bool | None, model: Store, moe_layers: Collection[int], names: Names
) -> Adapter | None:
    """The one that is named. One that lies beside the weights may have been merged already, so the user must say."""
    if named is None:
        if model.size(CONFIG) is not None and not _is_for_the_engine(model, moe_layers, names):
            remedy = "name its folder with --adapter to merge it, or move it away to serve the model without it"
            raise CheckpointError(f"{model.where(CONFIG)}: a PEFT adapter lies beside the weights; {remedy}")
        return None
    if not str(named):
        raise ConfigError("the adapter's name is empty")
    adapter = Adapter.open(str(named), token)
    adapter.require_plain_lora()
    for layer in set(adapter.routed_layers) - set(moe_layers):
        tensor = next(tensor for name, tensor in adapter.layers[layer].items() if is_routed(name))
        raise adapter.tensors.error(
            tensor, "is for experts that this model lacks; serve the model that it was made for"
        )
    if others := len(adapter.tensors.files) - len(_in_blocks(adapter, moe_layers, names)):
        log.warning("%d tensors of %s are outside the MoE blocks: the engine must apply those itself", others, named)
    return adapter


def _is_for_the_engine(model: Store, moe_layers: Collection[int], names: Names) -> bool:
    return model.size(WEIGHTS) is not None and not _in_blocks(Adapter(model), moe_layers, names)


def _in_blocks(adapter: Adapter, layers: Collection[int], names: Names) -> list[str]:
    return [name for n in layers for name in adapter.layers.get(n, ()) if _within_block(name, names, True) is not None]


def _within_block(name: str, names: Names, has_shared: bool) -> str | None:
    """A name within the layer, as one within its MoE block. None if it is elsewhere."""
    for block in filter(None, names.blocks):
        if name.startswith(f"{block}."):
            return name[len(block) + 1 :]
    beside = has_shared and names.shared.startswith("../") and name.startswith(f"{names.shared[3:]}.")
    return name if beside or _LIKE_A_BLOCKS.search(name) else None


@dataclass(frozen=True)
class _Pair:
    """A module's factors. PEFT nests one pair inside another, where it adapts several parameters of a module."""

    module: str  # within the block
    a: Tensor
    b: Tensor

    @property
    def target(self) -> str:
        return self.a.name.removeprefix("base_model.model.").replace(".base_layer", "").removesuffix(".lora_A.weight")


@dataclass(frozen=True)
class _Matcher:
    """Fills in one layer's `changes`."""

    adapter: Adapter
    base: Tensors
    names: Names
    stored: StoredLayer
    spec: LayerSpec
    changes: Changes

    def match(self, tensors: dict[str, Tensor]) -> None:
        factors: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            if (rest := _within_block(name, self.names, self.spec.shared is not None)) is None:
                continue
            if tensor.dtype not in _FLOATS:
                raise self._refuse(tensor, f"is {tensor.dtype}, not a float of 16 or 32 bits")
            if found := _FACTOR.fullmatch(rest):
                factors[found[1], found[2]][found[3]] = tensor
            else:
                self._replace(rest.replace(".base_layer", ""), tensor)
        stacks, stack_modules = [], {stack.rpartition(".")[0] for both in self.names.stacks for stack in both}
        for (module, _), both in factors.items():
            if len(both) != 2 or len(both["A"].shape) != 2 or len(both["B"].shape) not in (2, 3):
                raise self._refuse(next(iter(both.values())), "is not one of two matrices, lora_A and lora_B")
            pair = _Pair(module, both["A"], both["B"])
            if module in (*stack_modules, "experts"):
                stacks.append(pair)
            elif _ROUTED.match(f"{module}."):
                self._add_to_one_expert(pair)
            else:
                self._add_by_name(pair)
        self._add_to_stacks(stacks)

    def _replace(self, name: str, tensor: Tensor) -> None:
        """A tensor that was trained whole, through `modules_to_save` or `bias`."""
        old = self._stored_tensor(name, tensor)
        if old.shape != tensor.shape:
            raise self._misfit(tensor, list(old.shape))
        self.changes.replacements[old.name] = tensor

    def _add_by_name(self, pair: _Pair) -> None:
        """To the router, the shared expert or its gate."""
        old = self._stored_tensor(f"{pair.module}.weight", pair.a)
        if len(old.shape) != 2:
            raise self._refuse(pair.a, f"is for {old.name}, which is no matrix")
        self.changes.terms[old.name, 0].append(Term(self._low_rank(pair, "weight", (old.shape[0], old.shape[1]))))

    def _add_to_one_expert(self, pair: _Pair) -> None:
        kinds = {**_PROJECTIONS, "gate_up_proj": "gate_up"} | dict(
            zip(self.names.projections, ("gate", "up", "down"), strict=True)
        )
        found = re.fullmatch(r"experts\.(\d+)\.(\w+)", pair.module)
        if not found or int(found[1]) >= len(self.stored.experts) or kinds.get(found[2]) not in self._shapes():
            raise self._refuse(pair.a, "is for no matrix of this model's experts")
        kind = kinds[found[2]]
        self._add_to_expert(
            self.stored.experts[int(found[1])], kind, Term(self._low_rank(pair, "weight", self._shapes()[kind]))
        )

    def _add_to_stacks(self, pairs: list[_Pair]) -> None:
        """PEFT does not record which parameter a pair is for, nor which way round it is. Only its sizes tell."""
        shapes = {kind: shape for kind, shape in self._shapes().items() if kind != "gate"}
        if "gate_up" in shapes:
            del shapes["up"]
        matched, ways = {}, set()
        for pair in pairs:
            sizes = pair.b.shape[0], pair.a.shape[1]
            fitting = [kind for kind, shape in shapes.items() if sorted(shape) == sorted(sizes)]
            if len(fitting) != 1 or fitting[0] in matched:
                known = " and ".join(f"{kind}_proj {list(shape)}" for kind, shape in shapes.items())
                raise self._refuse(
                    pair.a, f"makes a product of {list(sizes)}, which does not single out one of {known}"
                )
            matched[fitting[0]] = pair
            if sizes[0] != sizes[1]:
                ways.add(sizes != shapes[fitting[0]])
        if pairs and len(ways) != 1:
            raise self._refuse(pairs[0].a, "could be either way round, as releases of PEFT differ and no shape tells")
        for kind, pair in matched.items():
            flipped, parameter = True in ways, f"{kind}_proj" if pair.module == "experts" else "weight"
            low_rank = self._low_rank(pair, parameter, shapes[kind], len(self.stored.experts), flipped)
            for number, expert in enumerate(self.stored.experts):
                self._add_to_expert(expert, kind, Term(low_rank, expert=number))

    def _add_to_expert(self, expert: StoredExpert, kind: str, term: Term) -> None:
        kinds, everything = ("gate", "up") if kind == "gate_up" else (kind,), slice(None)
        for one in kinds:
            matrix = getattr(expert, one)
            grid = matrix.values
            if matrix.format.quantised or not isinstance(grid, Grid):
                raise self._quantised(term.pair.a, grid.tensor)
            taken = self._half(one, self.names.interleaved) if kind == "gate_up" else everything
            placed = self._half(one, expert.interleaved) if one != "down" and expert.gate is expert.up else everything
            placed_term = replace(term, taken=taken, placed=placed, transposed=grid.transposed)
            self.changes.terms[grid.tensor.name, expert.index].append(placed_term)

    def _half(self, kind: str, interleaved: bool) -> slice:
        """The gate's or the up projection's outputs, where one matrix holds both."""
        second, width = int(kind == "up"), self.spec.experts.width
        return slice(second, None, 2) if interleaved else slice(second * width, (second + 1) * width)

    def _shapes(self) -> dict[str, tuple[int, int]]:
        """Of one routed expert's matrices, as outputs and inputs."""
        first, width = self.stored.experts[0], self.spec.experts.width
        hidden = self.spec.expert_hidden
        gated = {"gate": (width, hidden), "gate_up": (2 * width, hidden)} if first.gate else {}
        return {**gated, "up": (width, hidden), "down": (hidden, width)}

    def _low_rank(
        self, pair: _Pair, parameter: str, shape: tuple[int, int], experts: int = 1, flipped: bool = False
    ) -> LowRank:
        full = f"{pair.target}.{parameter}"
        named = any(f".{full}".endswith(f".{name}") for name in self.adapter.config.items("target_parameters") or ())
        rank, scale = self.adapter.rank_and_scale(full if named or experts > 1 else pair.target)
        outputs, inputs = shape[::-1] if flipped else shape
        by_expert = experts > 1 and rank > 1 and self.adapter.is_b_by_expert(parameter)
        b_shape = (outputs, experts, rank) if by_expert and len(pair.b.shape) == 3 else (outputs, rank * experts)
        for tensor, wanted in ((pair.a, (rank * experts, inputs)), (pair.b, b_shape)):
            if tensor.shape != wanted:
                raise self._misfit(tensor, list(wanted))
        return LowRank(pair.a, pair.b, scale, experts, flipped, by_expert)

    def _stored_tensor(self, name: str, cause: Tensor) -> Tensor:
        """Any of the block's but the routed experts', whose layout in a file may not be the one that PEFT saw."""
        found = next(filter(self.base.__contains__, self._spellings(name)), None)
        if found is None or is_routed(found):
            raise self._refuse(cause, "is in an MoE block, but is nothing that moe-cluster can apply")
        if self.base[found].dtype not in _FLOATS:
            raise self._quantised(cause, self.base[found])
        return self.base[found]

    def _spellings(self, name: str) -> Iterator[str]:
        """What the checkpoint may call a tensor. transformers renames some blocks and routers when it loads them."""
        known = self.stored.experts[0].down.values.tensor.name
        in_layer = IN_A_LAYER.search(known)
        stem = known[: in_layer.start(2)] if in_layer else ""
        module, _, leaf = name.rpartition(".")
        routers = (*self.names.routers, *_ROUTERS)
        for block in (*self.names.blocks, ""):
            for spelling in (name, *(f"{router}.{leaf}" for router in routers if module in routers)):
                yield f"{stem}{block}.{spelling}" if block else stem + spelling

    def _quantised(self, tensor: Tensor, stored: Tensor) -> CheckpointError:
        remedy = "serve the float checkpoint with --adapter and --quantize"
        return self.adapter.tensors.error(
            tensor, f"cannot be added exactly to {stored.name}, which is quantised; {remedy}"
        )

    def _misfit(self, tensor: Tensor, wanted: list[int]) -> CheckpointError:
        cause = f"has shape {list(tensor.shape)}, but the model and {CONFIG} imply {wanted}"
        return self.adapter.tensors.error(tensor, f"{cause}; serve the model that it was made for")

    def _refuse(self, tensor: Tensor, cause: str) -> CheckpointError:
        return self.adapter.tensors.error(tensor, f"{cause}; {_MERGE_IT}")
