"""Fetches what an engine keeps of a model on the hub, which is everything but its routed experts."""

import hashlib
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from filelock import FileLock

from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.checkpoint.adapter import CONFIG
from moe_cluster.checkpoint.config import read_json
from moe_cluster.checkpoint.drafts import new_folder
from moe_cluster.checkpoint.export import DIGESTS, DIGESTS_VERSION, write_without_experts
from moe_cluster.checkpoint.hub import HubStore, is_hub_name
from moe_cluster.checkpoint.store import FolderStore
from moe_cluster.checkpoint.tensors import INDEX, SINGLE
from moe_cluster.checkpoint.unread import EVERY_SETTING
from moe_cluster.errors import CheckpointError

log = logging.getLogger(__name__)

_SMALL_FILES = ("config.json", "generation_config.json", "hf_quant_config.json", "quantize_config.json")


def without_experts(
    name: str,
    keep_layers: Collection[int] = (),
    *,
    predicts: bool = False,
    subfolder: str | None = None,
    **options: Any,
) -> str | None:
    """A folder to load in place of `name`, or None if the engine should load that in its usual way.

    It has the experts of `keep_layers`, and with `predicts` those of the prediction layers.
    The options are `revision`, `token`, `cache_dir` and `local_files_only`. The folder is kept for next time.
    """
    if subfolder or not is_hub_name(name):
        return None
    store = HubStore.open(name, "config.json", **options)
    snapshot = Path(str(store.local_path("config.json"))).parent
    index = read_json(FolderStore(snapshot), INDEX) or {}
    if all((snapshot / file).exists() for file in set(index.get("weight_map", {}).values()) or [SINGLE]):
        return None
    # Beside the model's files, since that cache is known to be writable. The hub's own tools remove it with them.
    home = snapshot.parent.parent / f"without-experts-{DIGESTS_VERSION}"
    kept = hashlib.sha256(repr((sorted(keep_layers), predicts)).encode()).hexdigest()[:8]
    folder = home / (f"{store.commit}-keeping-{kept}" if keep_layers or predicts else store.commit)
    if folder.exists():
        return str(folder)
    if options.get("local_files_only") or hub.constants.HF_HUB_OFFLINE:
        return None
    if any(store.size(file) is not None for file in (CONFIG, DIGESTS)):  # It has an adapter, or no experts.
        return None
    with FileLock(f"{folder}.lock"):  # An engine's processes all start together.
        if not folder.exists():
            try:
                there = ModelOptions(
                    revision=store.commit, token=store.token, hub_cache=store.cache_dir, ignored_settings=EVERY_SETTING
                )
                model = open_model(name, there)
            except CheckpointError as error:
                log.warning("the whole of %s is downloaded, since its experts cannot be told apart: %s", name, error)
                return None
            log.info("downloading %s without its routed experts, to %s", name, folder)
            with new_folder(folder) as draft:
                assert model.finder
                predicting = set(model.finder.blocks) - set(model.moe_layers) if predicts else ()
                write_without_experts(model, draft, _SMALL_FILES, {*keep_layers, *predicting})
    return str(folder)
