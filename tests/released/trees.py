"""The released code and today's, each run in processes of its own, and a model that both can serve."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.released.surface import shape_of
from tests.service import Service

COMMIT = "a848968"
ROOT = Path(__file__).parents[2]
FILES = Path(__file__).parent / "files"
TOKENS = {"MOE_CLUSTER_TOKEN": "released-test-token", "MOE_CLUSTER_ADMIN_TOKEN": "released-test-admin-token"}
# The archive has no built CPU kernel.
SERVE = ["--devices-per-host", 2, "--mesh", "attn_dp=2", "--kernel", "xla", "--spare-slots", 1]
SERVE += ["--exchange", "gather", "--max-batch-tokens", 8]  # few programs to compile
_METRICS = """
import json, sys
from moe_cluster.monitoring.series import samples
status = json.loads(sys.argv[1])
status["replicas"][0]["hosts"][0]["memory_limit"] = 1  # a CPU reports none
print(json.dumps({sample.name: list(sample.labels) for sample in samples(status)}))
"""


def recorded(name):
    return json.loads((FILES / f"{name}.json").read_text())


class Tree:
    def __init__(self, folder):
        self._environment = TOKENS | {"PYTHONPATH": str(folder)}
        self._python = ["env", "-C", folder, sys.executable]  # Ray puts the working folder on its workers' path.
        found = self.python("-c", "import moe_cluster; print(moe_cluster.__file__)")
        assert Path(found.strip()).is_relative_to(folder), f"{found} hides the code in {folder}"

    @classmethod
    def released(cls, folder):
        archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT], capture_output=True)
        assert not archive.returncode, f"this needs commit {COMMIT}: run `git fetch --unshallow`. {archive.stderr}"
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        return cls(folder)

    def python(self, *arguments):
        command = [*self._python, *map(str, arguments)]
        result = subprocess.run(command, env=os.environ | self._environment, capture_output=True, text=True)
        assert not result.returncode, result.stderr
        return result.stdout

    def command(self, *arguments):
        return self.python("-m", "moe_cluster", *arguments)

    def serve(self, model):
        return Service(model, *SERVE, env=self._environment, command=[*self._python, "-m", "moe_cluster"])

    def visit(self, address, answers):
        """Makes every kind of call, and returns the rows that came back, by name."""
        self.python(Path(__file__).parent / "visitor.py", address, answers)
        return dict(np.load(answers))

    def outputs(self, address, model):
        """The fields of the JSON reports that the schema does not cover, and the labels of each metric."""
        load = ["--clients", 2, "--rate", 50, "--skew", 3, "--tokens", 16, "--seconds", 0.3]
        bench = json.loads(self.command("bench", address, *load, "--json"))
        plan = json.loads(self.command("plan", model, "--tpu", "v6e:2x2", "--json"))
        metrics = json.loads(self.python("-c", _METRICS, self.command("status", address, "--json")))
        return {"bench": shape_of(bench) | {"version": bench["version"]}, "plan": shape_of(plan), "metrics": metrics}


def write_model(folder):
    """The same bytes everywhere: a placement file names its model's routers, and `RandomState` never changes."""
    config = {"model_type": "olmoe", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 32}
    config |= {"num_experts": 8, "num_experts_per_tok": 2, "torch_dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"gate": (8, 64)}
    for expert in range(8):
        matrices = {"gate": (32, 64), "up": (32, 64), "down": (64, 32)}
        shapes |= {f"experts.{expert}.{name}_proj": shape for name, shape in matrices.items()}
    random = np.random.RandomState(0)
    tensors = {
        f"model.layers.{layer}.mlp.{name}.weight": (random.randint(-64, 65, shape) / 256).astype(np.float32)
        for layer in range(2)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder
