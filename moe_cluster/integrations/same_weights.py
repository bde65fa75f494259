"""Tells an engine whether the service holds the rest of its model."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import try_to_load_from_cache

from moe_cluster.calls import Description, TensorSample
from moe_cluster.checkpoint import Model, ModelOptions, open_model
from moe_cluster.checkpoint.adapter import CONFIG
from moe_cluster.checkpoint.digest import digest_experts
from moe_cluster.checkpoint.export import read_digests
from moe_cluster.checkpoint.origin import sample_name, sampled_items
from moe_cluster.checkpoint.unread import EVERY_SETTING
from moe_cluster.client.sameness import StoredExperts, compare_samples
from moe_cluster.errors import CheckpointError, ConfigError
from moe_cluster.planning.layout import weight_bytes
from moe_cluster.spec import ComputeDtype, MeshShape

log = logging.getLogger(__name__)

_SERVE_IT = "serve this checkpoint, or `moe-cluster update` to it"
_FUNCTION = "activation", "activation_settings", "gates_on"
_MOST_READ_BYTES = 16 << 30  # of experts on the engine's own disk. Every process of an engine reads them.
_DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def sample_of(name: str, tensor: torch.Tensor) -> TensorSample | None:
    """None unless it is a float tensor of the text model, and is here to be read."""
    short_name = sample_name(name)
    if short_name is None or tensor.dtype not in _DTYPES or tensor.is_meta or not tensor.numel():
        return None
    data = tensor.detach().reshape(-1)[sampled_items(tensor.numel())].cpu().contiguous().view(torch.uint8)
    return TensorSample(short_name, _DTYPES[tensor.dtype], tuple(tensor.shape), data.numpy().tobytes())


def activations_in(folder: Path | None, layers: Collection[int]) -> dict[int, dict[str, object]]:
    """By layer, what a folder's config says of the routed experts' function, for `require_same_layer`."""
    try:
        if folder is None:
            raise CheckpointError("its config is not on this machine")
        options = ModelOptions(tuple(layers), load_format="dummy", ignored_settings=EVERY_SETTING)
        infos = open_model(str(folder), options).layer_infos()
    except (CheckpointError, ConfigError) as error:
        log.warning("the engine's activation is not compared with the service's: %s", error)
        return {}
    return {info.layer: {name: getattr(info, name) for name in _FUNCTION} for info in infos}


def require_real_weights(served: Description, remedy: str) -> None:
    if not all(info.checkpoint_digest for info in served.layers):
        raise ConfigError(f"the service has random weights; start it without --load-format dummy, or {remedy}")


def require_same_checkpoint(
    served: Description, layers: Collection[int], samples: Sequence[TensorSample], name: str, folder: Path | None
) -> bool:
    """At an engine's start, after its routers have been compared. Returns whether one side is a quantised copy.

    `folder` is what the engine has loaded: `name`, or its copy without experts. `samples` are of its other tensors.
    """
    ours = (read_digests(folder) or _read_experts(folder, served, layers, name)) if folder else {}
    pairs = {
        n: (StoredExperts.of(ours.get(n, "")), StoredExperts.of(served.layer(n).checkpoint_digest)) for n in layers
    }
    for layer, (here, there) in pairs.items():
        if here.formats == there.formats and here.digest != there.digest:
            raise _other_experts(served, name, layer, here.digest, there.digest)
    unlike = [(here, there) for here, there in pairs.values() if here.formats != there.formats]
    for here, there in unlike:
        # Where the engine's experts are not known, a quantised service may well be a copy of them.
        if here.is_quantised_unlike(there) or (
            not here.formats and there.is_quantised_unlike(StoredExperts("float32"))
        ):
            formats = f"the experts are {here.formats or 'absent'} in {name} and {there.formats} in the service"
            log.warning("%s, so only their routers could be compared", formats)
            return True
    if unlike:
        require_same_tensors(
            served, samples, f"the service holds another model ({served.model}) than {name}", _SERVE_IT
        )
    return False


def require_same_tensors(served: Description, samples: Sequence[TensorSample], fault: str, remedy: str) -> None:
    """That the checkpoint behind the service has the tensors that the engine holds."""
    compared, different = compare_samples(samples, served.origin.samples, routers_only=False)
    if different:
        raise ConfigError(f"{fault}: they differ in the tensor {different[0]}; {remedy}")
    if not compared:
        raise ConfigError(f"{fault}, for all that can be told: they have no tensor in common to compare; {remedy}")


def _read_experts(folder: Path, served: Description, layers: Collection[int], name: str) -> Mapping[int, str]:
    """By layer, their `checkpoint_digest`; none if the folder has no experts. Where it can, it compares every byte."""
    beside = str(folder) if (folder / CONFIG).exists() else None
    dtype = cast(ComputeDtype, served.layers[0].dtype)
    options = ModelOptions(tuple(layers), dtype, adapter=beside, ignored_settings=EVERY_SETTING)
    try:
        model = open_model(str(folder), options)
        infos = model.layer_infos()
    except (CheckpointError, ConfigError) as error:
        log.warning("the experts of %s cannot be sampled, so its other tensors are compared: %s", name, error)
        return {}
    if folder.name != served.origin.revision:  # One commit on the hub has the same bytes everywhere.
        _require_same_bytes(model, served, name)
    return {info.layer: info.checkpoint_digest for info in infos}


def _require_same_bytes(model: Model, served: Description, name: str) -> None:
    """In the layers that the service holds as they are stored here: with the same sample, adapter and rounding."""
    size = sum(weight_bytes(spec, "gmm_ep", MeshShape()) for spec in model.specs.values())
    if size > _MOST_READ_BYTES:
        log.warning("the experts of %s are too large to read here, so a sample of each is compared", name)
        return
    for layer, spec in model.specs.items():
        here, there = model.layer_info(layer), served.layer(layer)
        is_alike = (here.checkpoint_digest, here.weight_format) == (there.checkpoint_digest, there.weight_format)
        if is_alike and there.experts_digest not in ("", digest := digest_experts(model.read_hashes(layer), spec)):
            raise _other_experts(served, name, layer, digest, there.experts_digest)


def _other_experts(served: Description, name: str, layer: int, here: str, there: str) -> ConfigError:
    return ConfigError(
        f"the service holds other experts ({served.model}) than {name}: in layer {layer}, their digest is "
        f"{here} here and {there} there; {_SERVE_IT}"
    )


def local_folder(
    name: str, revision: str | None = None, cache_dir: Any = None, subfolder: str = "", **_: Any
) -> Path | None:
    """Never downloads."""
    if os.path.isdir(name):
        return Path(name, subfolder or "").absolute()
    try:
        found = try_to_load_from_cache(name, str(Path(subfolder or "", "config.json")), cache_dir, revision)
    except ValueError:  # no name that the hub could have
        found = None
    return Path(found).parent if isinstance(found, str) else None
