"""Rules for the source that neither ruff nor import-linter can state."""

import ast
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from moe_cluster.errors import ConfigError, require_private_names

PACKAGE = Path(__file__).parent.parent / "moe_cluster"
SOURCES = {
    path.resolve(): ast.parse(path.read_text())
    for folder in (PACKAGE, PACKAGE / "actors")
    for path in folder.rglob("*.py")
    if "_pb2" not in path.name
}


def test_no_two_classes_have_one_name():
    names = Counter(node.name for tree in SOURCES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_few_modules_lie_loose():
    assert len([path for path in PACKAGE.glob("*.py") if not path.name.startswith("__")]) <= 6


def test_every_package_says_what_it_is_for():
    assert [path for path, tree in SOURCES.items() if path.name == "__init__.py" and not ast.get_docstring(tree)] == []


def test_a_patch_whose_target_has_gone_is_refused():
    library = SimpleNamespace(__name__="library", _kept=1)
    require_private_names(library, "_kept", library="library<2")
    with pytest.raises(ConfigError, match=r"library has no _gone.*install library<2"):
        require_private_names(library, "_kept", "_gone", library="library<2")
