"""Renders the Helm chart."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "k8s"
REQUIRED = {"tpu": "v6e:4x4", "model": "some/model", "image": "example.invalid/moe-cluster:1"}
WEIGHTS = {
    "model": "/weights/tiny",
    "volumes": [{"name": "weights", "persistentVolumeClaim": {"claimName": "weights"}}],
    "volumeMounts": [{"name": "weights", "mountPath": "/weights", "readOnly": True}],
}


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)} on PATH")


def helm(*arguments, **values):
    command = ["helm", *map(str, arguments), "--values", "-"]
    return subprocess.run(command, input=json.dumps(REQUIRED | values), capture_output=True, text=True, timeout=120)


class Release:
    def __init__(self, *flags, **values):
        result = helm("template", "moe", CHART, "--namespace", "default", *flags, **values)
        assert result.returncode == 0, result.stderr
        self.objects = list(filter(None, yaml.safe_load_all(result.stdout)))

    def all(self, kind):
        return [found for found in self.objects if found["kind"] == kind]

    def one(self, kind):
        (found,) = self.all(kind)
        return found

    @property
    def slices(self):
        (group,) = self.one("RayCluster")["spec"]["workerGroupSpecs"]
        return group

    @property
    def pods(self):
        """Their templates, by role."""
        return {
            "head": self.one("RayCluster")["spec"]["headGroupSpec"]["template"],
            "host": self.slices["template"],
            "front-end": self.one("Deployment")["spec"]["template"],
        }

    def container(self, role):
        (container,) = self.pods[role]["spec"]["containers"]
        return container

    def selected(self, labels):
        """The roles whose pods carry these labels."""
        return {role for role, pod in self.pods.items() if labels.items() <= pod["metadata"]["labels"].items()}
