"""Every released name, flag, field and value is still there. Additions are free."""

import ast
import json

import pytest

from moe_cluster.cli.main import parse
from moe_cluster.cli.serve import config_from
from tests.released import surface
from tests.released.trees import COMMAND_LINES, ROOT, recorded

SURFACE, BEHAVIOUR = recorded("surface"), recorded("behaviour")
VARIABLES = {f"MOE_CLUSTER_{name}" for name in ("ADDRESS", "TOKEN", "ADMIN_TOKEN")} | {"XDG_CACHE_HOME", "NO_COLOR"}
VARIABLES |= {f"MOE_CLUSTER_TLS_{name}" for name in ("CA", "CERT", "KEY", "SERVER_NAME")}


def test_python_names_keep_their_paths_and_parameters():
    today = {name: surface.python_name(name) for name in SURFACE["python"]}
    assert not surface.losses(SURFACE["python"], today)


@pytest.mark.parametrize("part", ["commands", "protocol", "chart"])
def test_nothing_is_lost_from(part):
    assert not surface.losses(SURFACE[part], getattr(surface, part)())


@pytest.mark.parametrize("command", COMMAND_LINES)
def test_flags_keep_their_defaults(command):
    options = parse([command, *COMMAND_LINES[command]])
    today = vars(options) | (vars(config_from(options)) if command == "serve" else {})
    assert not surface.losses(BEHAVIOUR["defaults"][command], json.loads(json.dumps(today, default=str)))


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
