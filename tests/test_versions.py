"""A user's install cannot bring a JAX that is newer, or older, than those that CI tests."""

import re
import tomllib
from pathlib import Path

from moe_cluster.actors import jax_group

ROOT = Path(__file__).parent.parent


def test_the_range_of_jax_runs_from_the_oldest_tested_version_to_the_newest():
    oldest, newest = re.findall(r"^jax==([\d.]+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    tested = f"jax>={oldest},<={newest}"
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert tested in extras["local"]
    assert jax_group._JAX.strip("'") == tested
