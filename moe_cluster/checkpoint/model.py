"""Opens a model: checks its config and every tensor's header before a byte of weights is loaded."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from moe_cluster.calls import LayerInfo, router_fingerprint
from moe_cluster.checkpoint.adapter import WEIGHTS, choose_adapter
from moe_cluster.checkpoint.config import Config
from moe_cluster.checkpoint.differences import first_difference
from moe_cluster.checkpoint.digest import Digests, digest_random_layer
from moe_cluster.checkpoint.families import BUILT_IN
from moe_cluster.checkpoint.family import find_family
from moe_cluster.checkpoint.layout import Finder, StoredExpert, StoredLayer, first_expert_modules
from moe_cluster.checkpoint.quantize import TARGETS
from moe_cluster.checkpoint.readers import DummyReader
from moe_cluster.checkpoint.scheme import Scheme, read_scheme
from moe_cluster.checkpoint.source import Source
from moe_cluster.checkpoint.store import open_store
from moe_cluster.checkpoint.tensors import Tensors
from moe_cluster.errors import CheckpointError, ConfigError
from moe_cluster.formats import WeightFormat
from moe_cluster.spec import ComputeDtype, ExpertSpec, Formats, LayerSpec, LoadFormat, Quantize, require_one_of
from moe_cluster.weights import LayerReader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelOptions:
    layers: tuple[int, ...] | None = None  # by the model's own numbers; None: every MoE layer
    dtype: ComputeDtype | None = None  # None: the checkpoint's, with float32 standing in for float16
    quantize: str | None = None
    load_format: str = "safetensors"
    revision: str | None = None
    token: str | None = field(default=None, repr=False)
    adapter: str | None = None  # a PEFT LoRA to merge: a folder, an fsspec URL or a Hugging Face name

    def __post_init__(self) -> None:
        require_one_of("dtype", self.dtype or "float32", ComputeDtype)
        require_one_of("quantize", self.quantize or "fp8", Quantize)
        require_one_of("load_format", self.load_format, LoadFormat)
        if self.adapter is not None and self.load_format == "dummy":
            raise ConfigError("an adapter cannot be merged into random weights: leave out --load-format dummy")


@dataclass(frozen=True, eq=False)
class Model:
    """The MoE layers to serve. It can be sent to a host, which then reads its own shards."""

    name: str
    model_type: str
    specs: Mapping[int, LayerSpec]
    finder: Finder | None  # None: random weights
    source: Source | None = None  # the finder's files, as they were when the model was opened

    @property
    def first_spec(self) -> LayerSpec:
        """Layers differ in their weight formats at most."""
        return next(iter(self.specs.values()))

    @property
    def bytes_read(self) -> int:
        return self.finder.tensors.bytes_read if self.finder else 0

    def reader(self, layer: int) -> LayerReader:
        """It raises `CheckpointError` if a file is no longer what was opened."""
        return self.source.reader(layer) if self.source else DummyReader(self.specs[layer], layer)

    def digest(self, layer: int) -> str:
        """16 hex digits that name the values of the layer's router, experts and shared expert, as they are served."""
        return self._digests(layer).weights

    def download(self) -> None:
        """Fills this machine's Hugging Face cache with the files that hold these layers, if they come from there."""
        if self.finder:
            self.finder.tensors.store.download(self.finder.files(self.specs))
        if self.source and self.source.adapter:
            self.source.adapter.tensors.store.download([WEIGHTS])

    def layer_info(self, layer: int) -> LayerInfo:
        fingerprint = router_fingerprint(self.reader(layer).router().weight.T) if self.source else ""
        info, digests = LayerInfo.of(layer, self.specs[layer], fingerprint), self._digests(layer)
        return replace(info, weights_digest=digests.weights, checkpoint_digest=digests.checkpoint)

    def layer_infos(self) -> tuple[LayerInfo, ...]:
        if self.source:
            self.source.sample(self.specs)
        return tuple(map(self.layer_info, self.specs))

    def require_same_shapes(self, other: "Model") -> None:
        """Raises unless `other` can take this model's place with no new compile. Opening it checked its headers."""
        if difference := first_difference(self.specs, other.specs):
            remedy = "new weights must have the same layers, shapes and formats; restart the service for any others"
            raise CheckpointError(f"{other.name} cannot replace {self.name}: {difference}; {remedy}")

    def same_source(self, other: "Model", layer: int) -> bool:
        """Whether the files prove, with no sampling, that the layer is the same in both. False if they cannot."""
        if self.specs[layer] != other.specs.get(layer):
            return False
        if self.source and other.source:
            return self.source.proves_same(other.source, layer)
        return self.source is other.source  # Random weights are the same every time.

    def _digests(self, layer: int) -> Digests:
        return self.source.digests(layer) if self.source else digest_random_layer(self.specs[layer], layer)


def open_model(name: str, options: ModelOptions = ModelOptions()) -> Model:
    """`name` is a Hugging Face name, a folder or an fsspec URL."""
    store = open_store(str(name), options.revision, options.token)
    config = Config.read(store)
    family = find_family(config, BUILT_IN)
    config = replace(config, defaults=family.defaults)
    spec = family.spec(config, "float32")
    layers = _chosen_layers(family.moe_layers(config), options.layers, config)
    scheme = read_scheme(config, first_expert_modules(family.names, layers[0]))
    declared = WeightFormat(config.get("dtype") if config.get("dtype") in ("float16", "float32") else "bfloat16")

    if options.load_format == "dummy":
        finder = None
        options = replace(options, dtype=options.dtype or _compute_dtype(declared))
        # FP8 and int8 checkpoints quantise their shared experts too.
        formats = Formats.all(_kept_as(scheme.format or declared, options))
        shared = spec.shared and replace(spec.shared, formats=formats)
        spec = replace(spec, dtype=options.dtype, experts=replace(spec.experts, formats=formats), shared=shared)  # type: ignore[arg-type]
        specs = dict.fromkeys(layers, spec)
    else:
        finder = Finder(Tensors(store), family.names, spec, scheme.block)
        finder.tensors.read_headers(finder.files(layers))
        first = finder.layer(layers[0]).experts[0].gate.format
        options = replace(options, dtype=options.dtype or _compute_dtype(declared if first.quantised else first))
        specs = {layer: _stored_spec(spec, finder.layer(layer), options) for layer in layers}
    _report(scheme, specs, options)
    source = None
    if finder:
        adapter = choose_adapter(options.adapter, options.token, store, family.moe_layers(config), family.names)
        source = Source(finder, specs, adapter)
    return Model(str(name), str(config.get("model_type")), specs, finder, source)


def _chosen_layers(known: list[int], wanted: Iterable[int] | None, config: Config) -> list[int]:
    if not known:
        raise config.error("the model has no MoE layer; serve a Mixture-of-Experts model")
    chosen = known if wanted is None else sorted(set(wanted))
    if not chosen or not set(chosen) <= set(known):
        raise ConfigError(f"layers {sorted(set(chosen) - set(known))} are not among the model's MoE layers, {known}")
    return chosen


def _compute_dtype(format: WeightFormat) -> ComputeDtype:
    return "bfloat16" if format.element == "bfloat16" else "float32"


def _kept_as(stored: WeightFormat, options: ModelOptions) -> WeightFormat:
    if stored.quantised:
        return stored
    if options.quantize:
        return TARGETS[options.quantize]
    return WeightFormat("bfloat16") if options.dtype == "bfloat16" else stored


def _stored_spec(spec: LayerSpec, stored: StoredLayer, options: ModelOptions) -> LayerSpec:
    def common(formats: Iterable[WeightFormat]) -> WeightFormat:
        kept = {_kept_as(format, options) for format in formats}
        if len(kept) == 1:
            return kept.pop()
        mixed = " and ".join(sorted(map(str, kept)))
        log.warning("the experts beside %s mix %s; float32 holds them all exactly", stored.router.name, mixed)
        return WeightFormat("float32")

    def with_formats(expert: ExpertSpec, members: list[StoredExpert]) -> ExpertSpec:
        columns = zip(*((member.gate.format, member.up.format, member.down.format) for member in members), strict=True)
        return replace(expert, formats=Formats(*map(common, columns)))

    shared = with_formats(spec.shared, [stored.shared]) if spec.shared and stored.shared else None
    experts = with_formats(spec.experts, stored.experts)
    return replace(spec, dtype=options.dtype or spec.dtype, experts=experts, shared=shared)


def _report(scheme: Scheme, specs: Mapping[int, LayerSpec], options: ModelOptions) -> None:
    held = {format.element for spec in specs.values() for format in vars(spec.experts.formats).values()}
    if options.quantize and options.quantize not in held:
        raise ConfigError(
            f"the experts are already {' and '.join(sorted(held))}, and are never re-quantised; "
            f"leave out --quantize {options.quantize}, or start from a float checkpoint"
        )
    if scheme.activations:
        log.info("activations are %s, finer than the %s that this checkpoint allows", options.dtype, scheme.activations)
