"""Tells an engine, from files that are on its own disk, whether the service holds the experts that it expects."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache

from moe_cluster.calls import Description, LayerInfo
from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.checkpoint.adapter import CONFIG
from moe_cluster.checkpoint.export import read_digests
from moe_cluster.errors import CheckpointError, ConfigError

log = logging.getLogger(__name__)


class StoredExperts(NamedTuple):
    """The parts of a `checkpoint_digest`. Each is empty where there is none."""

    formats: str = ""
    digest: str = ""
    adapter: str = ""

    @classmethod
    def of(cls, info: LayerInfo) -> "StoredExperts":
        return cls(*info.checkpoint_digest.split(":"))


def require_same_experts(served: Description, layers: Iterable[int], name: str, files: str, **hub: Any) -> None:
    """Compares a sample of every routed expert in the engine's checkpoint `name` with the service's own.

    `files` is what the engine has loaded: `name`, or its copy without experts. It passes where nothing can be told:
    the checkpoint has neither experts nor their digests, or has them in another format.
    """
    theirs = {layer: StoredExperts.of(served.layer(layer)) for layer in layers}
    if not (known := tuple(layer for layer, stored in theirs.items() if stored.digest)):
        return
    folder = _local_folder(files, **hub)
    recorded = folder and read_digests(folder)
    try:
        ours = recorded or (_sample(folder, known) if folder else {})
    except (CheckpointError, ConfigError) as error:
        log.info("the service's experts are not compared with those of %s: %s", name, error)
        return
    for layer in known:
        here, there = StoredExperts(*ours.get(layer, "").split(":")[:3]), theirs[layer]
        if here.formats == there.formats and here.digest != there.digest:
            raise ConfigError(
                f"the service holds other experts ({served.model}) than {name}: in layer {layer}, their digest is "
                f"{here.digest} here and {there.digest} there; serve this checkpoint, or `moe-cluster update` to it"
            )


def _sample(folder: Path, layers: tuple[int, ...]) -> dict[int, str]:
    beside = str(folder) if (folder / CONFIG).exists() else None
    infos = open_model(str(folder), ModelOptions(layers, adapter=beside)).layer_infos()
    return {info.layer: info.checkpoint_digest for info in infos}


def _local_folder(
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
