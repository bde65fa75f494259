"""The package as a user installs it: in a clean environment, outside the checkout."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.checkpoints import write_tiny, write_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parent.parent
SOURCES = ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)]


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)

    def install(self, *requirements, **env):
        pip = [sys.executable, "-m", "pip", "--python", self.folder / "venv", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, "-c", ROOT / "constraints.txt", *requirements], check=True, env=os.environ | env)

    def run(self, program, *arguments):
        env = {
            name: value
            for name, value in os.environ.items()
            if name not in ("PYTHONPATH", "JAX_NUM_CPU_DEVICES", "PYTHONDONTWRITEBYTECODE")
        }
        command = [self.folder / "venv" / "bin" / program, *arguments]
        return subprocess.run(
            command, cwd=self.folder, env=env | {"XDG_CACHE_HOME": str(self.folder)}, capture_output=True, text=True
        )


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that a file missing from that shows too."""
    subprocess.run(
        [sys.executable, "-m", "build", "--outdir", out := tmp_path_factory.mktemp("dist"), ROOT], check=True
    )
    (wheel,) = out.glob("*.whl")
    return wheel


@pytest.mark.parametrize("source", SOURCES)
def test_the_client_alone_is_light_and_the_extras_serve_and_generate(source, request, tmp_path):
    url = f"git+file://localhost{ROOT}" if source == "git" else request.getfixturevalue("wheel").as_uri()
    user = Environment(tmp_path)
    (tmp_path / "actors.py").write_text("raise SystemExit('the user has an actors.py of their own')")

    user.install(f"moe-cluster @ {url}")
    listing = (
        "import moe_cluster, importlib.metadata as m; moe_cluster.Client; print(*(d.name for d in m.distributions()))"
    )
    installed = user.run("python", "-c", listing).stdout.split()
    assert "grpcio" in installed
    assert not {"jax", "jaxlib", "ray", "torch"} & set(installed)
    assert "with its `server` extra" in user.run("moe-cluster", "serve", "some/model").stderr

    user.install(f"moe-cluster[server,transformers] @ {url}")
    write_tiny("olmoe", tmp_path / "model")
    write_tokenizer(tmp_path / "model")
    result = user.run("moe-cluster", "generate", "model", "w5 w6", "--hosts", "1", "--max-new-tokens", "3")
    assert result.stdout.startswith("w"), result.stderr
    assert all(words in result.stderr for words in ("kernel cpu:", "tokens/s", "Ray dashboard: http://127.0.0.1:"))


@pytest.mark.exhaustive
def test_without_a_compiler_it_installs_and_says_that_it_uses_xla(wheel, tmp_path):
    (source,) = wheel.parent.glob("*.tar.gz")
    user = Environment(tmp_path)
    user.install("--no-cache-dir", f"moe-cluster[local] @ {source.as_uri()}", CC="no-compiler", CXX="no-compiler")
    write_tiny("olmoe", tmp_path / "model")

    result = user.run(
        "python",
        "-c",
        "import moe_cluster, numpy; print(moe_cluster.load('model').forward(0, numpy.ones(64, 'f')).shape)",
    )

    assert result.stdout == "(64,)\n", result.stderr
    assert "was not built" in result.stderr
