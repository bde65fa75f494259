"""Files that a release wrote or read mean the same today."""

import json
import shutil

import jax

import moe_cluster
from moe_cluster.balancing.placement_file import Placements
from moe_cluster.checkpoint import open_model
from moe_cluster.checkpoint.export import read_digests
from moe_cluster.planning.cost import Path
from moe_cluster.runtime.host import Runtime
from moe_cluster.runtime.options import RuntimeOptions
from moe_cluster.runtime.warmup import host
from moe_cluster.runtime.warmup.tuning_cache import TuningCache
from moe_cluster.service.config_file import read_config_file
from moe_cluster.spec import Choices, MeshShape
from tests.reference import row_error
from tests.released.trees import FILES, recorded, write_model
from tests.released.visitor import X

MESH = MeshShape(attn_dp=2)
TUNED_WITH = {"moe-cluster": "0.1.0", "jax": "0.10.2"}


def test_a_config_file_with_every_key():
    assert json.loads(json.dumps(read_config_file(FILES / "config.yaml"), default=str)) == recorded("config")


def test_a_placement_file(tmp_path):
    layers = moe_cluster.load(write_model(tmp_path)).describe().layers
    fitted = Placements.read(FILES / "placement.json").fitted(layers, str(MESH), dict.fromkeys((0, 1), (2, 5)))
    stored = {entry["layer"]: entry["devices"] for entry in recorded("placement")["layers"]}
    assert {layer: slots.reshape(2, 5).tolist() for layer, slots in fitted.items()} == stored


def test_a_tuning_cache_still_hits(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "version", TUNED_WITH.get)  # other versions are meant to miss
    options = RuntimeOptions(MESH, Choices(kernel="xla"), max_batch_tokens=16, spare_slots=1)
    runtime = Runtime(open_model(write_model(tmp_path)), options, jax.devices()[:2])
    (file,) = shutil.copytree(FILES / "tuning", tmp_path / "tuning").iterdir()

    timings = TuningCache(str(tmp_path), host.Warmup(runtime, {}).candidates().key).read()

    rows = json.loads(file.read_text())["timings"]
    assert timings, "the key has changed"
    assert [timings[row["bucket"]][Path(row["backend"], row["exchange"])] for row in rows] == [
        row["seconds"] for row in rows
    ]


def test_the_digests_of_an_export_without_experts_still_match_its_checkpoint(tmp_path):
    infos = open_model(write_model(tmp_path)).layer_infos()
    assert read_digests(FILES / "export-without-experts") == {info.layer: info.checkpoint_digest for info in infos}


def test_a_quantised_export_still_holds_the_same_weights(tmp_path):
    exported = moe_cluster.load(FILES / "export-int4", mesh="data=1")
    original = moe_cluster.load(write_model(tmp_path), mesh="data=1")
    assert exported.describe().layer(1).checkpoint_digest == "int4/32 asymmetric:52e5075da4c4fc6b"
    assert row_error(exported.forward(1, X), original.forward(1, X)) < 0.3  # int4's rounding
