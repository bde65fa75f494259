"""The hub's client alone, with no torch, so that this can run beside each version of it that is allowed."""

from pathlib import Path

import huggingface_hub
import numpy as np

import moe_cluster
from benchmarks.stores import MockStore
from moe_cluster.checkpoint import ModelOptions, open_model
from tests.hub import use_hub

FOLDER = Path(__file__).parent / "released/files/export-int4"


def test_a_gated_model_is_read_in_ranges_downloaded_and_then_found_offline(tmp_path, monkeypatch):
    right = moe_cluster.load(FOLDER, mesh="data=1")
    layer = right.describe().layers[0]
    x = np.ones((2, layer.hidden), np.float32)
    with MockStore(FOLDER, token="secret") as store:
        use_hub(store.url, tmp_path, monkeypatch)
        model = open_model("acme/tiny", ModelOptions(token="secret"))
        assert model.layer_infos() == open_model(FOLDER).layer_infos()
        model.read_hashes(layer.layer)
        assert {count for file, count in store.resolved.items() if file.endswith(".safetensors")} == {1}
        model.download()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    y = moe_cluster.load("acme/tiny", mesh="data=1").forward(layer.layer, x)
    np.testing.assert_array_equal(y, right.forward(layer.layer, x))
