"""Finds one MoE block's tensors, in whichever layout the checkpoint has. Any that is left over stops start-up."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from moe_cluster.checkpoint.family import Names
from moe_cluster.checkpoint.matrices import Grid, StoredMatrix
from moe_cluster.checkpoint.quantisation import Quantisation
from moe_cluster.checkpoint.spellings import Claims, Wanted, find_matrix, values_name
from moe_cluster.checkpoint.tensors import Tensor, Tensors
from moe_cluster.spec import ExpertSpec, LayerSpec

log = logging.getLogger(__name__)

# What usually stands before `layers.N.`. Vision towers and prediction heads have layers of their own.
PREFIXES = ("model.", "language_model.model.", "model.language_model.", "language_model.", "", "backbone.")
_RARER_PREFIXES = ("model.llm.", "model.decoder.", "thinker.model.", "transformer.")
_OTHER_TOWERS = re.compile(r"mtp|nextn|draft|vis[iu]|audio|speech|talker|encoder")
_IN_A_LAYER = re.compile(r"((.*?)(?:layers|blocks)\.(\d+)\.)")

# Spellings that several families share. A family's own `Names` are tried first.
_ROUTERS = ("gate", "router", "router.gate", "router.layer", "router.classifier", "router.proj", "gate.wg")
_SELECTION_BIASES = (
    *(f"{owner}e_score_correction_bias" for owner in ("gate.", "", "router.", "experts.", "moe_statics.")),
    *("gate.moe_statics.e_score_correction_bias", "expert_bias", "gate.expert_bias", "gate.bias", "router_bias"),
)
_SHARED = ("shared_experts", "shared_expert", "shared_mlp")
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), ("linear_gate", "up_proj", "down_proj"))
# These serve quantised activations, which moe-cluster does not use, or repeat a shape that is checked anyway.
_UNNEEDED = re.compile(r"[._]((input|output|activation)_(global_)?(scale|zero_point|amax)(_ub)?|weight_shape)$")


@dataclass(frozen=True)
class StoredExpert:
    gate: StoredMatrix | None
    up: StoredMatrix  # the gate's own, where one tensor holds both
    down: StoredMatrix
    index: int = 0  # in a stack
    interleaved: bool = False

    @property
    def grids(self) -> list[Grid]:
        return [grid for matrix in (self.gate, self.up, self.down) if matrix for grid in matrix.grids]

    @property
    def tensors(self) -> list[Tensor]:
        return [grid.tensor for grid in self.grids]


@dataclass(frozen=True)
class StoredLayer:
    name: str  # of the block
    router: StoredMatrix | None  # None: the client routes, by weights of another kind
    experts: list[StoredExpert]
    shared: StoredExpert | None
    matrices: Mapping[str, StoredMatrix]  # the block's others, by their names in `RouterWeights`
    vectors: Mapping[str, Grid]  # likewise


def _join(block: str, name: str) -> str:
    """A name that starts with `../` lies beside the block."""
    return f"{block[: block.rindex('.', 0, -1)]}.{name[3:]}" if name.startswith("../") else block + name


def possible_modules(names: Names, layer: int, shared: bool, projection: int) -> list[str]:
    """What a checkpoint might call gate (0), up (1) or down (2) of a layer's first expert, or of its shared one."""
    owners = dict.fromkeys((names.shared, *_SHARED)) if shared else ["experts.0"]
    ends = dict.fromkeys(spelling[projection] for spelling in (names.projections, *_PROJECTIONS[:2]))
    blocks = [f"{prefix}layers.{layer}.{block}.".replace("..", ".") for prefix in PREFIXES for block in names.blocks]
    return [f"{_join(block, owner)}.{end}" for block in blocks for owner in owners for end in ends]


class Finder:
    """Knows where each layer's block is. It can be sent to a host."""

    def __init__(self, tensors: Tensors, names: Names, quantisation: Quantisation) -> None:
        self.tensors, self.names, self.quantisation = tensors, names, quantisation
        self._by_stem: dict[str, list[str]] = defaultdict(list)  # A stem is a name up to its layer's number.
        stems: dict[str, dict[int, str]] = defaultdict(dict)
        for name in tensors.files:
            if match := _IN_A_LAYER.match(name):
                self._by_stem[match[1]].append(name)
                stems[match[2]][int(match[3])] = match[1]
        known = (*PREFIXES, *_RARER_PREFIXES)
        others = [prefix for prefix in stems if prefix not in known and not _OTHER_TOWERS.search(prefix)]
        found = {prefix: self._blocks_among(stems[prefix]) for prefix in (*known, *others)}
        holders = [prefix for prefix, blocks in found.items() if blocks]
        self.blocks = found[holders[0]] if holders else {}  # by layer
        rivals = [prefix for prefix in holders if (prefix in known) == (holders[0] in known)]
        if len(rivals) > 1:
            first, second = (next(iter(found[prefix].values())) for prefix in rivals[:2])
            raise tensors.conflict(f"it has experts under both {first} and {second}; export the one model to serve")
        if holders and holders[0] not in known:
            log.warning("the experts lie under the unusual prefix %s, and are served from there", holders[0])

    def files(self, layers: Iterable[int]) -> list[str]:
        """Those that hold these layers' blocks."""
        return sorted({self.tensors.files[name] for layer in layers for name in self._members(layer)})

    def sizes(self, layer: int, spec: LayerSpec) -> tuple[int, int]:
        """The count and the width of a layer's experts, where its tensors agree on them, and else `spec`'s."""
        block, count, width = self._block(layer), spec.num_experts, spec.experts.width
        numbers = (re.match(r"experts\.(\d+)\.", name[len(block) :]) for name in self._members(layer))
        held = len({match[1] for match in numbers if match})
        first = [f"{block}experts.0.{name}.weight" for name in self.projections(f"{block}experts.0.")[1:]]
        stack = self.stack(block, spec.experts)
        up, down = (self.shape(name) for name in ([block + name for name in stack[-2:]] if stack else first))
        held = down[0] if len(down) == 3 else held
        router = self.shape(self.router(block) or "")
        if router[:1] == (held + spec.routing.zero_experts,):
            count = held
        if len(up) == len(down) > 1 and (not stack or self.names.transposed is False):
            rows = up[-2] // (2 if stack and len(stack) == 2 and spec.experts.gated else 1)
            width = rows if down[-2:] == (spec.expert_hidden, rows) and up[-1] == spec.expert_hidden else width
        return count, width

    def layer(self, layer: int, spec: LayerSpec) -> StoredLayer:
        search = _Search(self, self._block(layer), spec, Claims(self.tensors))
        stored = search.layer()
        for name in self._members(layer):
            rest = name[len(search.block) :]
            stays_with_engine = spec.routing.by_client and not search.is_routed(rest)
            if name not in search.claims.taken and not _UNNEEDED.search(name) and not stays_with_engine:
                cause = "is in an MoE block, but moe-cluster has no use for it, and would answer wrongly without it"
                remedy = "check the config's model_type and quantization_config, or export the model without it"
                raise self.tensors.error(self.tensors[name], f"{cause}; {remedy}")
        return stored

    def routed_names(self, layer: int, spec: LayerSpec) -> list[str]:
        """The tensors of a layer's routed experts. A router's bias that lies among those is not one of them."""
        search = _Search(self, block := self._block(layer), spec, Claims(self.tensors))
        rests = (name[len(block) :] for name in self._members(layer) if name.startswith(block))
        return [block + rest for rest in rests if search.is_routed(rest) and rest not in _SELECTION_BIASES]

    def _blocks_among(self, stems: Mapping[int, str]) -> dict[int, str]:
        starts = ("experts.", *(name.removesuffix("weight") for stack in self.names.stacks for name in stack[-1:]))
        found: dict[int, str] = {}
        for layer, stem in stems.items():
            for block in (f"{stem}{name}.".replace("..", ".") for name in self.names.blocks):
                wanted = tuple(block + start for start in starts)
                if any(name.startswith(wanted) for name in self._by_stem[stem]):
                    found.setdefault(layer, block)
        return found

    def _block(self, layer: int) -> str:
        if layer not in self.blocks:
            usual = f"model.layers.{layer}.{self.names.blocks[0]}.experts".replace("..", ".")
            raise self.tensors.missing(f"{usual}.*, though the config makes this an MoE layer")
        return self.blocks[layer]

    def _members(self, layer: int) -> list[str]:
        block, names = self._block(layer), self.names
        stem = next(stem for stem in (block, _join(block, "../")) if stem in self._by_stem)
        owned = [block] if block != stem else [f"{block}{name}." for name in ("experts", "gate", "router", *_SHARED)]
        owned += [_join(block, name) for name in (f"{names.shared}.", names.selection_bias)]
        return [name for name in self._by_stem[stem] if name.startswith(tuple(owned))]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[name].shape if name in self.tensors else ()

    def is_stored(self, name: str) -> bool:
        return values_name(self.tensors, name) is not None

    def router(self, block: str) -> str | None:
        return next(
            filter(self.is_stored, (f"{block}{name}.weight" for name in (*self.names.routers, *_ROUTERS))), None
        )

    def projections(self, prefix: str) -> tuple[str, str, str]:
        """The spelling that has the most of its three here."""
        spellings = (self.names.projections, *_PROJECTIONS)
        return max(spellings, key=lambda names: sum(self.is_stored(f"{prefix}{name}.weight") for name in names))

    def stack(self, block: str, expert: ExpertSpec) -> tuple[str, ...] | None:
        usual = Names().stacks if expert.gated else (("experts.up_proj", "experts.down_proj"),)
        stacks = (*(stack for stack in self.names.stacks if expert.gated or "gate" not in stack[0]), *usual)
        return next((stack for stack in stacks if any(self.is_stored(block + name) for name in stack)), None)


@dataclass(frozen=True)
class _Search:
    """Claims one block's tensors."""

    finder: Finder
    block: str
    spec: LayerSpec
    claims: Claims

    def layer(self) -> StoredLayer:
        spec, names, block = self.spec, self.finder.names, self.block
        router, vectors, matrices = self._router(), {}, {}
        if router and router.bias:
            vectors["bias"] = router.bias
        if spec.routing.selection_bias:
            options = [_join(block, name) for name in (names.selection_bias, *_SELECTION_BIASES)]
            options = [name for name in options if name not in self.claims.taken]
            tensor = self.claims.first(options) or self.claims.take(options[0])
            vectors["selection_bias"] = self.claims.vector(tensor, spec.router_outputs)
        if spec.shared_gate:
            matrices["shared_gate"] = self._matrix(Wanted(f"{block}{names.shared_gate}.weight", (1, spec.hidden)))
        if spec.latent:
            inward, norm, outward = (f"{block}{name}.weight" for name in names.latent)
            matrices["latent_in"] = self._matrix(Wanted(inward, (spec.latent.size, spec.hidden)))
            matrices["latent_out"] = self._matrix(Wanted(outward, (spec.hidden, spec.latent.size)))
            if spec.latent.norm_epsilon:
                vectors["latent_norm"] = self.claims.vector(self.claims.take(norm), spec.latent.size)
        if spec.output_norm:
            options = [block + name for name in names.output_norms]
            tensor = self.claims.first(options) or self.claims.take(options[0])
            stack = () if spec.output_norm.scale_first else (spec.num_experts,)
            self.claims.vector(tensor, spec.expert_hidden, stack)
            vectors["output_norm"] = Grid(tensor, stack[0] if stack else 1, spec.expert_hidden)
        return StoredLayer(block, router, self._in_one_order(self._routed()), self._shared(), matrices, vectors)

    def is_routed(self, rest: str) -> bool:
        """Whether a name within the block belongs to the routed experts."""
        stack = self.finder.stack(self.block, self.spec.experts) or ()
        return rest.startswith(("experts.", *(name.removesuffix("weight") for name in stack)))

    def _router(self) -> StoredMatrix | None:
        spec, name = self.spec, self.finder.router(self.block)
        shape = spec.router_outputs, spec.hidden
        if spec.routing.by_client and self.finder.shape(name or "") != shape:
            return None
        name = name or f"{self.block}{self.finder.names.routers[0]}.weight"
        return self._matrix(Wanted(name, shape, spec.routing.router_bias))

    def _shared(self) -> StoredExpert | None:
        if self.spec.shared is None:
            return None
        prefixes = [f"{_join(self.block, name)}." for name in (self.finder.names.shared, *_SHARED)]
        held = (p for p in prefixes if self.finder.is_stored(f"{p}{self.finder.projections(p)[2]}.weight"))
        return self._in_one_order([self._single(next(held, prefixes[0]), self.spec.shared, self.spec.hidden)])[0]

    def _routed(self) -> list[StoredExpert]:
        spec, names, count = self.spec, self.finder.names, self.spec.num_experts
        stack = self.finder.stack(self.block, spec.experts)
        if stack is None:
            return [self._single(f"{self.block}experts.{n}.", spec.experts, spec.expert_hidden) for n in range(count)]
        hidden, width, own = spec.expert_hidden, spec.experts.width, stack in names.stacks
        inward = width * (2 if spec.experts.gated and len(stack) == 2 else 1), hidden
        shapes = [*[inward] * (len(stack) - 1), (hidden, width)]
        wanted = [Wanted(self.block + n, s, spec.experts.bias, (count,)) for n, s in zip(stack, shapes, strict=True)]
        if len(self.finder.shape(wanted[0].name)) == 2 and own and names.flat:
            matrices = [self._flat(one, transposed=one is wanted[-1]) for one in wanted]
        else:
            transposed = own and names.transposed
            if transposed is None:  # Either may be square, but not both.
                telling = wanted[0 if hidden == width else -1]
                transposed = self.finder.shape(telling.name) == (count, *telling.shape[::-1])
            matrices = [self._matrix(replace(one, transposed=transposed)) for one in wanted]
        gate = matrices[0] if spec.experts.gated else None
        return [StoredExpert(gate, matrices[-2], matrices[-1], n, own and names.interleaved) for n in range(count)]

    def _flat(self, wanted: Wanted, transposed: bool) -> StoredMatrix:
        """Experts one below the other in a tensor of `[experts * width, hidden]`."""
        whole = self._matrix(Wanted(wanted.name, (wanted.stack[0] * self.spec.experts.width, self.spec.hidden)))
        self.claims.require_dtype(whole.values.tensor, ("F32", "F16", "BF16"))
        return StoredMatrix(whole.format, wanted.shape, Grid(whole.values.tensor, *wanted.shape, transposed))

    def _single(self, prefix: str, expert: ExpertSpec, hidden: int) -> StoredExpert:
        def matrix(name: str, *shape: int) -> StoredMatrix:
            return self._matrix(Wanted(f"{prefix}{name}.weight", (shape[0], shape[1]), expert.bias))

        gate, up, down = self.finder.projections(prefix)
        if expert.gated and self.finder.is_stored(f"{prefix}gate_up_proj.weight"):  # as Quark exports gpt-oss
            both = matrix("gate_up_proj", 2 * expert.width, hidden)
            return StoredExpert(both, both, matrix(down, hidden, expert.width), 0, self.finder.names.interleaved)
        first = matrix(gate, expert.width, hidden) if expert.gated else None
        return StoredExpert(first, matrix(up, expert.width, hidden), matrix(down, hidden, expert.width))

    def _in_one_order(self, experts: list[StoredExpert]) -> list[StoredExpert]:
        """If the first expert's inputs are shuffled, all are held as reordered, whatever the config says."""
        first = experts[0]
        if first.up.format.reordered or not any(m.is_shuffled(self.claims.tensors) for m in (first.up, first.down)):
            return experts

        def reordered(expert: StoredExpert) -> StoredExpert:
            gate, up, down = (m.reordered(True) if m and m.groups else m for m in (expert.gate, expert.up, expert.down))
            assert up and down
            return replace(expert, gate=up if expert.gate is expert.up else gate, up=up, down=down)

        return [*map(reordered, experts)]

    def _matrix(self, wanted: Wanted) -> StoredMatrix:
        # The first expert's scheme is the hint for all. Matching each of them against the settings would take minutes.
        module = re.sub(r"\.experts\.\d+\.", ".experts.0.", wanted.name).removesuffix(".weight")
        return find_matrix(self.claims, wanted, self.finder.quantisation.scheme([module]))
