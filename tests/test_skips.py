"""CI's rule on skips, in a pytest run of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import skips

ALLOWED = """
import pytest
def test_passes(): pass
def test_hardware(): pytest.skip("needs a TPU")
@pytest.mark.skipif(True, reason="this CPU lacks avx2")
def test_instructions(): pass
"""
OTHERS = {
    "test_tool.py": "import pytest\ndef test_tool(): pytest.skip('needs a TPU and helm')",
    "test_module.py": "import pytest\npytest.importorskip('no_such_module')",
    "test_known.py": "import pytest\n@pytest.mark.xfail\ndef test_known(): assert False",
}


def run_pytest(folder, files, *flags):
    for name, text in files.items():
        (folder / name).write_text(text)
    own = {"CI_OUTCOMES": str(folder / "outcomes"), "PYTHONPATH": str(Path(__file__).parents[1])}
    env = os.environ | own | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "tests.skips", *flags]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_listed_reasons_pass_and_are_counted(tmp_path):
    assert run_pytest(tmp_path, {"test_allowed.py": ALLOWED}).returncode == 0
    assert skips.totals(tmp_path / "outcomes") == [
        "1 skipped: needs a TPU",
        "1 skipped: this CPU lacks avx2",
        "1 passed, 0 failed, 2 skipped",
    ]


@pytest.mark.parametrize("flags", [(), ("-p", "xdist.plugin", "-n", "1")], ids=["one process", "xdist"])
def test_any_other_skip_fails_the_run(tmp_path, flags):
    result = run_pytest(tmp_path, {"test_allowed.py": ALLOWED} | OTHERS, *flags)
    assert result.returncode == 1
    assert all(f"tests/skips.py): {name}" in result.stdout for name in OTHERS), result.stdout
    assert skips.totals(tmp_path / "outcomes")[-1] == "1 passed, 3 failed, 2 skipped"
