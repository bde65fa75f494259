"""Every name, flag, field and value that the released manual shows is still there. Additions are free."""

import ast

import pytest

from tests.released import surface
from tests.released.trees import ROOT, recorded

VARIABLES = {f"MOE_CLUSTER_{name}" for name in ("ADDRESS", "TOKEN", "ADMIN_TOKEN")} | {"XDG_CACHE_HOME", "NO_COLOR"}
VARIABLES |= {f"MOE_CLUSTER_TLS_{name}" for name in ("CA", "CERT", "KEY", "SERVER_NAME")}


@pytest.mark.parametrize("part", ["python", "commands", "protocol", "chart"])
def test_nothing_is_lost_from(part):
    assert not surface.losses(recorded("surface")[part], getattr(surface, part)())


def test_the_code_still_names_every_environment_variable():
    nodes = (node for path in ROOT.glob("moe_cluster/**/*.py") for node in ast.walk(ast.parse(path.read_text())))
    assert not VARIABLES - {node.value for node in nodes if isinstance(node, ast.Constant)}


@pytest.mark.parametrize(
    ("parameters", "kept"),
    [
        ("a, b=1, keyword c=2", True),
        ("a, b=1, d=0, keyword e=0, keyword c=2, **more", True),
        ("a=0, b=1, c=2", True),
        ("a, d=0, b=1, keyword c=2", False),
        ("a, keyword b=1, keyword c=2", False),
        ("a, b=3, keyword c=2", False),
        ("a, b, keyword c=2", False),
        ("a, b=1", False),
        ("a, b=1, keyword c=2, keyword d", False),
    ],
)
def test_a_signature_may_change_only_if_every_old_call_still_works(parameters, kept):
    old, new = {"parameters": ["a", "b=1", "keyword c=2"]}, {"parameters": parameters.split(", ")}
    assert bool(surface.losses(old, new)) != kept
