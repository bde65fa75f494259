"""Files that the released commit wrote or read mean the same today."""

import json
import shutil

import jax

import moe_cluster
from moe_cluster.balancing.placement_file import Placements
from moe_cluster.checkpoint import open_model
from moe_cluster.planning.cost import Path
from moe_cluster.runtime.host import Runtime
from moe_cluster.runtime.options import RuntimeOptions
from moe_cluster.runtime.warmup import host
from moe_cluster.runtime.warmup.tuning_cache import TuningCache
from moe_cluster.service.config_file import read_config_file
from moe_cluster.spec import Choices, MeshShape
from tests.released.trees import FILES, recorded, write_model

BEHAVIOUR, MESH = recorded("behaviour"), MeshShape(attn_dp=2)


def test_a_config_file_with_every_key():
    assert json.loads(json.dumps(read_config_file(FILES / "config.yaml"), default=str)) == BEHAVIOUR["config"]


def test_a_placement_file(tmp_path):
    layers = moe_cluster.load(write_model(tmp_path)).describe().layers
    fitted = Placements.read(FILES / "placement.json").fitted(layers, str(MESH), dict.fromkeys((0, 1), (2, 5)))
    stored = {entry["layer"]: entry["devices"] for entry in recorded("placement")["layers"]}
    assert {layer: slots.reshape(2, 5).tolist() for layer, slots in fitted.items()} == stored


def test_a_tuning_cache_still_hits(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "version", BEHAVIOUR["versions"].get)  # other versions are meant to miss
    options = RuntimeOptions(MESH, Choices(kernel="xla"), max_batch_tokens=16, spare_slots=1)
    runtime = Runtime(open_model(write_model(tmp_path)), options, jax.devices()[:2])
    (file,) = shutil.copytree(FILES / "tuning", tmp_path / "tuning").iterdir()

    timings = TuningCache(str(tmp_path), host.Warmup(runtime, {}).candidates().key).read()

    rows = json.loads(file.read_text())["timings"]
    assert timings, "the key has changed"
    assert [timings[row["bucket"]][Path(row["backend"], row["exchange"])] for row in rows] == [
        row["seconds"] for row in rows
    ]
