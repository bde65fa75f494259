"""Opens a model: checks its config and every tensor's header before a byte of weights is loaded."""

import itertools
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from moe_cluster.calls import Description, LayerInfo, Limits, Origin, digest_model
from moe_cluster.checkpoint.adapter import WEIGHTS, choose_adapter
from moe_cluster.checkpoint.config import Config
from moe_cluster.checkpoint.differences import first_difference
from moe_cluster.checkpoint.digest import Hashes, HashingReader, digest_experts, digest_layer
from moe_cluster.checkpoint.families import BUILT_IN, REFUSED
from moe_cluster.checkpoint.family import Family, Names, find_family
from moe_cluster.checkpoint.layout import Finder, StoredLayer, possible_modules
from moe_cluster.checkpoint.origin import fingerprint
from moe_cluster.checkpoint.quantisation import Quantisation
from moe_cluster.checkpoint.quantize import TARGETS
from moe_cluster.checkpoint.readers import DummyReader
from moe_cluster.checkpoint.scheme import Scheme
from moe_cluster.checkpoint.source import Source
from moe_cluster.checkpoint.store import open_store
from moe_cluster.checkpoint.tensors import Tensors
from moe_cluster.checkpoint.unread import UnknownSettings, keys_of_other_families
from moe_cluster.errors import CheckpointError, ConfigError
from moe_cluster.formats import WeightFormat
from moe_cluster.spec import Choices, ComputeDtype, ExpertSpec, Formats, LayerSpec, LoadFormat, Quantize, require_one_of

log = logging.getLogger(__name__)

_OF_QUANTISATION = "of its quantisation that moe-cluster does not know"


@dataclass(frozen=True)
class ModelOptions:
    layers: tuple[int, ...] | None = None  # by the model's own numbers; None: every MoE layer
    dtype: ComputeDtype | None = None  # None: the checkpoint's, with float32 standing in for float16
    quantize: str | None = None
    load_format: str = "safetensors"
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)  # None: this machine's, if it has one; False: none
    adapter: str | None = None  # a PEFT LoRA to merge: a folder, an fsspec URL or a Hugging Face name
    ignored_settings: tuple[str, ...] = ()  # unknown ones, which would otherwise be refused
    hub_cache: str | None = None  # None: Hugging Face's usual folder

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
    moe_layers: tuple[int, ...] = ()  # of the whole model
    hashes: Mapping[int, Hashes] = field(default_factory=dict)  # by layer, once every byte has been read
    digests: Mapping[int, str] = field(default_factory=dict)  # likewise

    @property
    def first_spec(self) -> LayerSpec:
        """Other layers may differ from it in anything."""
        return next(iter(self.specs.values()))

    @property
    def bytes_read(self) -> int:
        return self.finder.tensors.bytes_read if self.finder else 0

    @property
    def is_remote(self) -> bool:
        """Whether any of its weights come over a network."""
        return self.finder is not None and any(map(self.finder.tensors.is_remote, self.finder.files(self.specs)))

    def reader(self, layer: int) -> HashingReader:
        """It raises `CheckpointError` if a file is no longer what was opened, or what was read before."""
        spec, known = self.specs[layer], self.hashes.get(layer)
        if self.source is None:
            return HashingReader(DummyReader(spec, layer), spec, known, f"random layer {layer}")
        reader = self.source.sealed_reader(layer) if known is None else self.source.reader(layer)
        return HashingReader(reader, spec, known, self.source.where(layer))

    def as_read(self, hashes: Mapping[int, Hashes], choices: Choices) -> "Model":
        """With these layers read: they have digests, and from now on they read these very weights or raise."""
        rounding = f"{choices.activations or ''} {choices.fp8_dispatch}"
        digests = {layer: digest_layer(own, self.specs[layer], rounding) for layer, own in hashes.items()}
        return replace(self, hashes={**self.hashes, **hashes}, digests={**self.digests, **digests})

    def read_hashes(self, layer: int) -> Hashes:
        """Reads the whole layer in this process."""
        return self.reader(layer).read_all()

    def digest(self, layer: int) -> str:
        """16 hex digits that name the layer as it is served. Empty until it has been read."""
        return self.digests.get(layer, "")

    @property
    def model_digest(self) -> str:
        return digest_model(self.digests) if self.digests else ""

    @property
    def origin(self) -> Origin:
        return self.source.origin(self.moe_layers) if self.source else Origin()

    def describe(self, buckets: tuple[int, ...], limits: Limits | None = None) -> Description:
        origin = self.origin
        identity = {"model_fingerprint": fingerprint(origin), "model_digest": self.model_digest}
        return Description(self.name, self.model_type, self.layer_infos(), buckets, limits, origin=origin, **identity)  # type: ignore[arg-type]

    def download(self) -> None:
        """Fills this machine's Hugging Face cache with the files that hold these layers, if they come from there."""
        if self.finder:
            self.finder.tensors.store.download(self.finder.files(self.specs))
        if self.source and self.source.adapter:
            self.source.adapter.tensors.store.download([WEIGHTS])

    def layer_info(self, layer: int) -> LayerInfo:
        info = replace(LayerInfo.of(layer, self.specs[layer]), weights_digest=self.digest(layer))
        if layer in self.hashes:
            info = replace(info, experts_digest=digest_experts(self.hashes[layer], self.specs[layer]))
        if self.source is None:
            return info
        sample = self.source.sample(layer)
        return replace(info, router_fingerprint=sample.router_fingerprint, checkpoint_digest=sample.experts)

    def layer_infos(self) -> tuple[LayerInfo, ...]:
        if self.source:
            self.source.sample_all(self.specs)
        return tuple(map(self.layer_info, self.specs))

    def changed_layers(self, old: "Model") -> list[int]:
        return [layer for layer in self.specs if self.digest(layer) != old.digest(layer)]

    def progress(self, layer: int, old: "Model") -> dict[str, Any]:
        """The fields of an `UpdateProgress`, once `layer` has been read."""
        digest, counts = self.digest(layer), {"done": len(self.hashes), "total": len(self.specs)}
        return {"layer": layer, "weights_digest": digest, "skipped": digest == old.digest(layer), **counts}

    def require_same_shapes(self, other: "Model") -> None:
        """Raises unless `other` can take this model's place. Only the type of unquantised weights may differ."""
        if difference := first_difference(self.specs, other.specs):
            remedy = "new weights must have the same layers, shapes and formats; restart the service for any others"
            raise CheckpointError(f"{other.name} cannot replace {self.name}: {difference}; {remedy}")


def open_model(name: str, options: ModelOptions = ModelOptions()) -> Model:
    """`name` is a Hugging Face name, a folder or an fsspec URL."""
    if str(name).lower().endswith(".gguf"):
        raise CheckpointError(f"{name}: GGUF is not read; give the model's safetensors checkpoint")
    store = open_store(str(name), options.revision, options.token, cache_dir=options.hub_cache)
    config = Config.read(store)
    family = find_family(config, {**BUILT_IN, **REFUSED})
    config = replace(config, defaults=family.defaults)
    moe_layers = family.moe_layers(config)
    layers = _chosen_layers(moe_layers, options.layers, config)
    unknown = UnknownSettings(options.ignored_settings)
    specs = {layer: _read_spec(family, config.of_layer(layer), unknown) for layer in layers}
    quantisation = Quantisation.read(store, config)
    schemes = {layer: _read_scheme(quantisation, family.names, layer, specs[layer]) for layer in layers}
    unknown.add(quantisation.where, _OF_QUANTISATION, quantisation.unknown)
    is_dummy = options.load_format == "dummy"
    adapter = None if is_dummy else choose_adapter(options.adapter, options.token, store, moe_layers, family.names)
    if adapter:
        unknown.add(adapter.config.where, "that moe-cluster does not know", adapter.unknown_settings())
    unknown.require_ignored()
    floats = WeightFormat(quantisation.dtype)

    if is_dummy:
        finder = None
        options = replace(options, dtype=options.dtype or _compute_dtype(floats))
        specs = {
            n: _declared_spec(spec, partial(_declared, quantisation, family.names, n), options)
            for n, spec in specs.items()
        }
    else:
        finder = Finder(Tensors(store), family.names, quantisation)
        count = family.num_layers(config)
        predicting = range(count, count + config.count("num_nextn_predict_layers", 0))
        if others := sorted(set(finder.blocks) - {*moe_layers, *predicting}):
            log.warning("layers %s have experts, but not according to %s, so they are not served", others, config.where)
        finder.tensors.read_headers(finder.files(layers))
        for layer in layers:
            specs[layer] = _resized(specs[layer], finder, layer, config)
            stored = finder.layer(layer, specs[layer])
            first = stored.experts[0].up.format
            if layer == layers[0]:
                options = replace(options, dtype=options.dtype or _compute_dtype(floats if first.quantised else first))
            _compare_formats(stored, schemes[layer], quantisation)
            specs[layer] = _stored_spec(specs[layer], stored, options)
    unknown.add(quantisation.where, _OF_QUANTISATION, quantisation.unknown)  # The tensors may have had rarer names.
    unknown.require_ignored()
    unknown.report()
    _report(schemes[layers[-1]], specs, options)
    source = None
    if finder:
        changes = {
            n: adapter.changes(finder.tensors, finder.names, n, finder.layer(n, spec), spec)
            for n, spec in specs.items()
            if adapter
        }
        specs |= {n: _with_room_for_sums(specs[n]) for n in changes if changes[n]}
        source = Source(finder, specs, adapter, changes)
        source.report_adapter()
    return Model(str(name), str(config.get("model_type")), specs, finder, source, tuple(moe_layers))


def _read_spec(family: Family, config: Config, unknown: UnknownSettings) -> LayerSpec:
    spec = family.spec(config, "float32")
    unknown.add(config.where, f"that {config.get('model_type')} does not have", keys_of_other_families(config, spec))
    return spec


def _read_scheme(quantisation: Quantisation, names: Names, layer: int, spec: LayerSpec) -> Scheme:
    """That of the routed up projection. The others are read too, for any settings of their own that are unknown."""
    for shared, projection in itertools.product({False, spec.shared is not None}, range(3)):
        quantisation.scheme(possible_modules(names, layer, shared, projection))
    return quantisation.scheme(possible_modules(names, layer, False, 1))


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


def _with_room_for_sums(spec: LayerSpec) -> LayerSpec:
    """Of a layer that an adapter changes. In 16 bits most of a small change would be rounded away."""

    def widened(shared: bool, projection: int) -> WeightFormat:
        expert = spec.shared if shared and spec.shared else spec.experts
        format = (expert.formats.gate, expert.formats.up, expert.formats.down)[projection]
        return format if format.quantised else WeightFormat(spec.dtype)

    return _with_formats(spec, widened, ModelOptions())


def _resized(spec: LayerSpec, finder: Finder, layer: int, config: Config) -> LayerSpec:
    """With the count and width of experts that the tensors have. Pruning tools often leave the config as it was."""
    (count, width), declared = finder.sizes(layer, spec), (spec.num_experts, spec.experts.width)
    if (count, width) == declared:
        return spec
    sizes = f"layer {layer} has {count} experts of width {width}, but the config says {declared[0]} of {declared[1]}"
    try:
        spec = replace(spec, num_experts=count, experts=replace(spec.experts, width=width))
    except ConfigError as error:
        raise config.error(f"{sizes}, and {error}; mend the config") from None
    log.warning("%s: %s; serving the tensors as they are", config.where, sizes)
    return spec


def _compare_formats(stored: StoredLayer, scheme: Scheme, quantisation: Quantisation) -> None:
    found = stored.experts[0].up.format
    said, held = (str(format) if format and format.quantised else "unquantised" for format in (scheme.format, found))
    if said.split("/")[0] != held.split("/")[0] or (
        said != held and found.block and found.block < stored.experts[0].up.shape[1]
    ):
        log.warning(
            "%s: the experts of %s are %s, not %s; serving them as they are",
            quantisation.where,
            stored.name[:-1],
            held,
            said,
        )


def _declared(quantisation: Quantisation, names: Names, layer: int, shared: bool, projection: int) -> WeightFormat:
    scheme = quantisation.scheme(possible_modules(names, layer, shared, projection))
    return scheme.format or WeightFormat(quantisation.dtype)


def _declared_spec(spec: LayerSpec, declared: Callable[[bool, int], WeightFormat], options: ModelOptions) -> LayerSpec:
    return _with_formats(spec, lambda shared, projection: _kept_as(declared(shared, projection), options), options)


def _stored_spec(spec: LayerSpec, stored: StoredLayer, options: ModelOptions) -> LayerSpec:
    def common(shared: bool, projection: int) -> WeightFormat:
        members = [stored.shared] if shared and stored.shared else stored.experts
        matrices = ((member.gate, member.up, member.down)[projection] for member in members)
        kept = {_kept_as(matrix.format, options) for matrix in matrices if matrix}
        if len(kept) == 1:
            return kept.pop()
        mixed = " and ".join(sorted(map(str, kept)))
        log.warning("the experts of %s mix %s; float32 holds them all exactly", stored.name[:-1], mixed)
        return WeightFormat("float32")

    return _with_formats(spec, common, options)


def _with_formats(spec: LayerSpec, format_of: Callable[[bool, int], WeightFormat], options: ModelOptions) -> LayerSpec:
    """`format_of` takes whether the expert is the shared one, and 0 for gate, 1 for up or 2 for down."""

    def formatted(expert: ExpertSpec, shared: bool) -> ExpertSpec:
        up, down = format_of(shared, 1), replace(format_of(shared, 2), reordered=False)
        return replace(expert, formats=Formats(format_of(shared, 0) if expert.gated else up, up, down))

    experts, shared = formatted(spec.experts, False), spec.shared and formatted(spec.shared, True)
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
