"""Writes a checkpoint again, a piece at a time: without its routed experts, or with its experts quantised.

Stock transformers is made to refuse the result. It would make up the experts that it does not find, or leave out
NVFP4's second scale.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from moe_cluster.checkpoint import compressed
from moe_cluster.checkpoint.adapter import WEIGHTS
from moe_cluster.checkpoint.config import read_json
from moe_cluster.checkpoint.layout import Finder
from moe_cluster.checkpoint.model import Model
from moe_cluster.checkpoint.store import FolderStore, Store
from moe_cluster.checkpoint.tensors import DTYPES, SINGLE, Range, Tensor, Tensors, merge_neighbours
from moe_cluster.checkpoint.writing import HeaderEntry, Shard, write_index, write_json
from moe_cluster.errors import CheckpointError, ConfigError
from moe_cluster.spec import ExpertSpec
from moe_cluster.weights import Expert

T = TypeVar("T")

DIGESTS = "expert_digests.json"  # In a checkpoint without experts, it says which ones belong to the rest.
DIGESTS_VERSION = 1
# transformers takes this for the name of the weights' file, and raises with it. Without that it would put random
# experts in the place of those that it does not find, and leave out NVFP4's second scale.
NOT_FOR_TRANSFORMERS = {"transformers_weights": "this is an export of moe-cluster; load it with its from_pretrained"}
_PIECE_BYTES = 16 << 20
_COPIERS, _QUANTISERS = 8, 4
_WEIGHT_FILES = re.compile(r"\.(safetensors|bin|pt|pth|gguf|h5|msgpack|onnx)(\.index\.json)?$")
# A processor's further parts, each in a file or a folder that is named after it. Some of them have weights.
_OF_A_PROCESSOR = re.compile(r"tokenizer|processor|feature_extractor|chat_template|vocab|speaker|spk_dict")
_DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


def write_without_experts(
    model: Model, folder: Path, small_files: Iterable[str] | None = None, keep_layers: Collection[int] = ()
) -> None:
    """`small_files` are copied too, where they exist. The default is all but weights and other checkpoints.

    The experts of `keep_layers` stay. These may be prediction layers, which follow the model's last.
    """
    finder = _finder(model)
    if unknown := sorted(set(keep_layers) - set(finder.blocks)):
        raise ConfigError(f"layers {unknown} cannot be kept: those with experts are {sorted(finder.blocks)}")
    left_out = [layer for layer in finder.blocks if layer not in keep_layers]
    routed = {name for n in left_out for name in finder.routed_names(n, model.specs.get(n, model.first_spec))}
    digests = {info.layer: info.checkpoint_digest for info in model.layer_infos()}
    write_index(folder, _copy_tensors(finder.tensors, folder, routed))
    _copy_small_files(finder.tensors.store, folder, small_files)
    _write_config(finder.tensors.store, folder)
    write_json(folder / DIGESTS, {"version": DIGESTS_VERSION, "layers": digests})
    _require_unchanged(finder.tensors)


def read_digests(folder: Path) -> dict[int, str]:
    """By layer, the `checkpoint_digest` of the experts that were left out. It is empty for any other folder."""
    if (found := read_json(FolderStore(folder), DIGESTS)) is None:
        return {}
    layers = found.get("layers")
    if found.get("version") != DIGESTS_VERSION or not isinstance(layers, dict) or not all(map(str.isdecimal, layers)):
        raise CheckpointError(
            f"{folder / DIGESTS}: expected version {DIGESTS_VERSION} with its layers; export it again"
        )
    return {int(layer): str(digest) for layer, digest in layers.items()}


def write_quantised(model: Model, folder: Path) -> None:
    """The routed and shared experts go into a file for each layer, as the model was opened to hold them."""
    finder, store = _finder(model), _finder(model).tensors.store
    if finder.quantisation.settings:
        raise ConfigError(
            f"{model.name} is quantised already, and is never re-quantised; start from a float checkpoint"
        )
    for spec in model.specs.values():
        _require_whole_groups(spec.experts, spec.expert_hidden)
        _require_whole_groups(spec.shared, spec.hidden)
    shards, targets, replaced = [], [], set()
    for layer, spec in tqdm(model.specs.items(), "quantising layers", leave=False, disable=None):
        stored = finder.layer(layer, spec)
        replaced |= {t.name for expert in (*stored.experts, stored.shared) if expert for t in expert.tensors}
        shared = stored.shared.down.values.tensor.name.rsplit(".", 2)[0] if stored.shared else None
        shards.append(_quantise_layer(model, layer, shared, folder))
        owners = [re.escape(f"{stored.name}experts.") + r"\d+", *([re.escape(shared)] if shared else [])]
        targets += [rf"re:{owner}\.\w+$" for owner in owners]
    write_index(folder, [*shards, *_copy_tensors(finder.tensors, folder, replaced, "other.safetensors")])
    _copy_small_files(store, folder, None)
    settings = compressed.settings(model.first_spec.experts.formats.up, targets)
    _write_config(store, folder, quantization_config=settings)
    _require_unchanged(finder.tensors)


def _write_config(store: Store, folder: Path, **changes: object) -> None:
    write_json(folder / "config.json", (read_json(store, "config.json") or {}) | changes | NOT_FOR_TRANSFORMERS)


def _finder(model: Model) -> Finder:
    assert model.finder, "random weights are not exported"
    return model.finder


def _require_whole_groups(expert: ExpertSpec | None, hidden: int) -> None:
    if expert and (block := expert.formats.up.block) and (hidden % block or expert.width % block):
        cause = f"compressed-tensors needs whole groups of {block}, and these experts are {hidden} by {expert.width}"
        raise ConfigError(f"{cause}; use --quantize int8, or quantise while serving")


def _quantise_layer(model: Model, layer: int, shared: str | None, folder: Path) -> Shard:
    finder, spec, reader = _finder(model), model.specs[layer], model.reader(layer)

    def spelled(expert: Expert, names: Sequence[str]) -> dict[str, np.ndarray]:
        matrices, biases = (expert.gate, expert.up, expert.down), (expert.gate_bias, expert.up_bias, expert.down_bias)
        arrays = {f"{name}.bias": bias for name, bias in zip(names, biases, strict=True) if bias is not None}
        for name, matrix, partner in zip(names, matrices, (expert.up, expert.gate, None), strict=True):
            own = compressed.tensors(matrix, partner) if matrix else {}
            arrays |= {f"{name}.{end}": array for end, array in own.items()}
        return arrays

    prefixes = [f"{finder.blocks[layer]}experts.{index}." for index in range(spec.num_experts)]
    names = finder.projections(prefixes[0])

    def routed(index: int) -> dict[str, np.ndarray]:
        return spelled(reader.expert(index, slice(0, spec.experts.width)), names)

    def entries(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, HeaderEntry]:
        return {prefix + end: HeaderEntry(_DTYPE_NAMES[a.dtype], a.shape, a.nbytes) for end, a in arrays.items()}

    def write(shard: Shard, prefix: str, arrays: dict[str, np.ndarray]) -> None:
        for end, array in arrays.items():
            shard.write(prefix + end, array.tobytes())

    first = routed(0)
    every = {name: entry for prefix in prefixes for name, entry in entries(prefix, first).items()}
    own = spelled(reader.shared(slice(0, spec.shared.width)), finder.projections(f"{shared}.")) if spec.shared else {}
    shard = Shard(folder / f"experts-{layer:05}.safetensors", every | entries(f"{shared}.", own))
    write(shard, f"{shared}.", own)
    write(shard, prefixes[0], first)
    _for_each(lambda index: write(shard, prefixes[index], routed(index)), range(1, spec.num_experts), _QUANTISERS)
    return shard


def _copy_tensors(tensors: Tensors, folder: Path, left_out: Collection[str], single: str = SINGLE) -> list[Shard]:
    """Into as many files as they come from. A lone one is called `single`. Neighbours are read together."""
    kept: dict[str, list[Tensor]] = {}
    tensors.read_headers({file for name, file in tensors.files.items() if name not in left_out})
    for name, file in tensors.files.items():
        if name not in left_out:
            kept.setdefault(file, []).append(tensors[name])
    names = {
        file: single if len(kept) == 1 else f"model-{n:05}-of-{len(kept):05}.safetensors"
        for n, file in enumerate(sorted(kept), 1)
    }
    shards = {
        file: Shard(folder / names[file], {t.name: HeaderEntry(t.dtype, t.shape, t.size) for t in own})
        for file, own in kept.items()
    }

    def copy(piece: Range) -> None:
        data = memoryview(tensors.store.read(*piece))
        for tensor in kept[piece.file]:
            start, stop = max(tensor.start, piece.start), min(tensor.start + tensor.size, piece.stop)
            if start < stop:
                shards[piece.file].write(
                    tensor.name, data[start - piece.start : stop - piece.start], start - tensor.start
                )

    runs = merge_neighbours(Range(t.file, t.start, t.start + t.size) for own in kept.values() for t in own)
    pieces = [
        Range(file, at, min(at + _PIECE_BYTES, stop))
        for file, start, stop in runs
        for at in range(start, stop, _PIECE_BYTES)
    ]
    _for_each(copy, pieces, _COPIERS, "copying the other weights")
    return list(shards.values())


def _is_copied(name: str) -> bool:
    """Other folders hold other checkpoints, such as a trainer's earlier ones."""
    first, *inner = name.split("/")
    if any(part.startswith(".") for part in (first, *inner)):
        return False
    return name == WEIGHTS or bool(_OF_A_PROCESSOR.search(first)) or not (inner or _WEIGHT_FILES.search(name))


def _copy_small_files(store: Store, folder: Path, names: Iterable[str] | None) -> None:
    for name in filter(_is_copied, store.names()) if names is None else names:
        if (size := store.size(name)) is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                for at in range(0, size, _PIECE_BYTES):
                    file.write(store.read(name, at, min(at + _PIECE_BYTES, size)))


def _require_unchanged(tensors: Tensors) -> None:
    for file, stamp in tensors.stamps.items():
        if tensors.store.stamp(file) != stamp:
            raise CheckpointError(f"{tensors.store.where(file)}: it changed while it was being read; try again")


def _for_each(work: Callable[[T], None], items: Sequence[T], threads: int, label: str = "") -> None:
    pool = ThreadPoolExecutor(threads)
    try:
        list(tqdm(pool.map(work, items), label, len(items), leave=False, disable=None if label else True))
    finally:
        pool.shutdown(cancel_futures=True)
