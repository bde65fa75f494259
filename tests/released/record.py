"""Runs the released commit, and writes files/. Only config.yaml is an input; the record has what was read from it."""

import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.released import surface
from tests.released.trees import COMMAND_LINES, FILES, Tree, write_model

_PARSE = """
import json, sys
from moe_cluster.cli.main import parse
print(json.dumps(vars(parse(sys.argv[1:])), default=str))
"""
_METRICS = """
import json, sys
from moe_cluster.serving.series import samples
status = json.loads(sys.argv[1])
status["replicas"][0]["hosts"][0]["memory_limit"] = 1  # a CPU reports none
print(json.dumps({sample.name: list(sample.labels) for sample in samples(status)}))
"""


def write(name, sections):
    """One line for each entry of each section."""

    def lines(entries):
        return ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())

    parts = (f' "{title}": {{\n{lines(entries)}\n }}' for title, entries in sections.items())
    (FILES / f"{name}.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


def main(scratch):
    for name in ("code", "model"):
        (scratch / name).mkdir()
    old, model = Tree.released(scratch / "code"), write_model(scratch / "model")
    write("surface", json.loads(old.python(surface.__file__)))
    defaults = {name: json.loads(old.python("-c", _PARSE, name, *line)) for name, line in COMMAND_LINES.items()}
    config = json.loads(old.python("-c", _PARSE, "serve", "--config", FILES / "config.yaml"))
    del config["command"], config["config"]
    with old.serve(model, "--cache-dir", scratch / "cache") as service:
        old.visit(service.address, scratch / "answers.npz")
        outputs = old.json_outputs(service.address, model)
        old.command("rebalance", service.address, "--save", scratch / "placement.json")
    (FILES / "placement.json").write_text((scratch / "placement.json").read_text().replace(str(model), "tiny"))
    shutil.rmtree(FILES / "tuning", ignore_errors=True)
    shutil.copytree(scratch / "cache/tuning", FILES / "tuning")
    behaviour = {
        "versions": {name: version(name) for name in ("moe-cluster", "jax")},
        "defaults": defaults,
        "config": config,
        "json": surface.shape_of(outputs),
        "metrics": json.loads(old.python("-c", _METRICS, json.dumps(outputs["status"]))),
    }
    write("behaviour", behaviour)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
