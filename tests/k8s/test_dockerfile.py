"""The Dockerfile's steps, without a container engine.

A stage is a throw-away overlay of this machine's root, with a fresh virtual environment for its base image's Python.
"""

import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.network import unavailable
from tests.cluster.conftest import Tiny
from tests.k8s.chart import ROOT
from tests.service import Service

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive, pytest.mark.timeout(1800)]

ENTER = """
set -e
mount --types overlay overlay --options "lowerdir=/,upperdir=$0/upper,workdir=$0/work" "$0/root"
for folder in /dev /proc /sys; do mount --rbind "$folder" "$0/root$folder"; done
exec chroot "$@"
"""


class Stage:
    def __init__(self, folder, image):
        assert image.startswith("python:{}.{}-".format(*sys.version_info)), "run this on the Dockerfile's Python"
        self.folder, self.files = folder, folder / "upper"
        for part in ("upper", "work", "root"):
            (folder / part).mkdir(parents=True)
        self.user, self.workdir, self.env = "0", "/", ["PATH=/base/bin:/usr/sbin:/usr/bin:/bin"]
        python = Path(sys.executable).resolve()
        self.run(f"{python} -m venv /base && chmod o+x {' '.join(map(str, python.parents))}")
        self.run("sed -i '/:1000:/d' /etc/passwd /etc/group")  # a base image has no users
        if "slim" in image:
            self.run("rm -f /usr/bin/cc /usr/bin/c++ /usr/bin/gcc /usr/bin/g++")

    @property
    def command(self):
        enter = ["unshare", "--mount", "sh", "-c", ENTER, self.folder, f"--userspec={self.user}", self.folder / "root"]
        return [*enter, "env", f"--chdir={self.workdir}", "--unset=PYTHONPATH", *self.env]

    def run(self, script):
        return subprocess.run([*self.command, "sh", "-c", script], check=True, stdout=subprocess.PIPE, text=True).stdout

    def path(self, name):
        return self.files / Path(self.workdir, name).relative_to("/")


def copy_context(target):
    """Understands a .dockerignore that excludes everything, lets some names back in, and then excludes patterns."""
    first, *rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert first == "*"
    excluded = shutil.ignore_patterns(*(rule.removeprefix("**/") for rule in rules if not rule.startswith("!")))
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, target / name, symlinks=True, ignore=excluded)
        else:
            shutil.copy(ROOT / name, target)


def build(folder):
    stages = {}
    for word, rest in re.findall(r"^([A-Z]+) (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", ""), re.M):
        match word, *rest.split():
            case "FROM", image, *name:
                stages[name[-1] if name else "last"] = stage = Stage(folder / str(len(stages)), image)
            case "WORKDIR", path:
                stage.run(f"mkdir -p {path}")
                stage.workdir = path
            case "COPY", ".", target:
                copy_context(stage.path(target))
            case "COPY", origin, source, target:
                shutil.copytree(stages[origin.removeprefix("--from=")].path(source), stage.path(target))
            case "RUN", *_:
                stage.run(rest)
            case "ENV", setting:
                stage.env.append(setting)
            case "USER", user:
                stage.user = user
                stage.env.append(f"HOME={stage.run(f'getent passwd {user}').split(':')[5]}")
            case _:
                assert word == "CMD", f"{word} is not understood here"
    return stage


@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed")
def test_the_image_has_what_the_chart_runs_and_serves_as_its_user():
    if reason := unavailable():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # an overlay's changes cannot lie on what it covers
        image = build(Path(folder))

        assert image.run("id -u") == "1000\n"
        assert "2.61" in image.run("ray --version")
        installed = set(re.findall(r"^[^=]+", image.run("pip freeze"), re.M))
        assert {"libtpu", "gcsfs"} <= installed and "torch" not in installed

        tiny = Tiny(image.path("/model"))
        for path in tiny.folder.iterdir():
            path.chmod(0o644)
        with Service("/model", "--cache-dir", "cache", command=[*image.command, "moe-cluster"]) as service:
            tiny.check(service.client, 19)
            assert "kernel cpu:" in service.log  # the one that the first stage compiled
