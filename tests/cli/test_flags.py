import json
import subprocess

import pytest

from moe_cluster import ConfigError, ServiceConfig
from moe_cluster.cli.main import parse
from moe_cluster.cli.serve import config_from
from moe_cluster.spec import MeshShape
from tests.checkpoints import write_tiny
from tests.service import COMMAND

FLAGS = [
    "org/model",
    "--hosts",
    "2",
    "--mesh",
    "attn_dp=2,model=1",
    "--layers",
    "0-2,7",
    "--revision",
    "1.10",
    "--no-dashboard",
]
YAML = """# a comment
version: 1
model: org/model
hosts: 2
mesh: attn_dp=2
layers: 0-2,7
revision: 1.10
dashboard: no
"""
NESTED = {
    "model": "org/model",
    "hosts": 2,
    "mesh": {"attn_dp": 2},
    "layers": ["0-2", 7],
    "revision": "1.10",
    "dashboard": False,
    "dtype": None,
}


def settings(*arguments):
    return vars(config_from(parse(["serve", *map(str, arguments)])))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [YAML, json.dumps(NESTED, indent="\t")], ids=["yaml", "json"])
def test_a_config_file_means_what_the_flags_mean(tmp_path, text, encoding):
    (path := tmp_path / "my settings").write_text(text, encoding, newline="\r\n")
    assert settings("--config", path) == settings(*FLAGS)
    assert settings(*FLAGS)["layers"] == (0, 1, 2, 7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_text_whose_bytes_look_like_tabs_stays_as_it_is(tmp_path, encoding):
    (path := tmp_path / "c.yaml").write_text("model:\t/data/三उ\n", encoding)
    assert settings("--config", path)["model"] == "/data/三उ"


@pytest.mark.parametrize("name", ["batching", "dashboard"])
@pytest.mark.parametrize(("line", "value"), [("no-{}: true", False), ("--no_{}: no", True), ("{}: off", False)])
def test_a_negative_flag_is_a_key_too(tmp_path, name, line, value):
    (path := tmp_path / "c.yaml").write_text(line.format(name))
    assert settings("model", "--config", path)[name] is value
    assert settings("model", "--config", path, f"--{name}")[name] is True


def test_python_values_mean_what_the_flags_mean():
    config = ServiceConfig("org/model", hosts=2, mesh={"attn_dp": 2}, layers=[0, 1, 2, 7], revision="1.10")
    assert vars(config) | {"dashboard": False} == settings(*FLAGS)
    assert ServiceConfig(**vars(config)) == config
    for wrong in ({"hosts": 1.5}, {"hosts": True}, {"layers": []}, {"step_timeout": float("nan")}, {"batching": 2}):
        with pytest.raises(ConfigError, match=f"{next(iter(wrong)).replace('_', '-')}: expected"):
            ServiceConfig("org/model", **wrong)


def test_the_command_line_wins_over_the_file(tmp_path):
    (path := tmp_path / "c.yaml").write_text(YAML + "max_batch_tokens: 64\nstep-timeout: 2.5")
    found = settings("other", "--config", path, "--hosts", 4)
    assert [found[key] for key in ("model", "hosts", "max_batch_tokens", "step_timeout")] == ["other", 4, 64, 2.5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hots: 2", "unknown setting 'hots'; known: .*hosts"),
        ("hosts: two", "hosts: expected a whole number"),
        ("backend: fast", "backend: expected one of auto"),
        ("insecure: maybe", "insecure: expected true or false"),
        ("hosts: 1\nhosts: 2", "line 2 sets hosts again"),
        ("batching: on\nno-batching: on", "batching is set twice"),
        ("no-hosts: 2", "unknown setting 'no-hosts'"),
        ("version: 2", "version 2"),
        ("hosts = 2", "expected settings such as"),
        ("hosts: [", "not valid YAML"),
    ],
)
def test_a_wrong_config_file_is_named(tmp_path, text, cause):
    (path := tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"c.yaml: {cause}"):
        settings("--config", path)


@pytest.mark.parametrize(
    ("devices", "experts", "mesh"), [(4, 8, "attn_dp=4"), (16, 8, "attn_dp=8,model=2"), (6, 4, "attn_dp=3,model=2")]
)
def test_the_default_mesh(devices, experts, mesh):
    assert MeshShape.default(devices, experts) == MeshShape.parse(mesh)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tiny("olmoe", folder := tmp_path_factory.mktemp("olmoe"))
    return folder


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("serve", "name a MODEL"),
        ("serve /no/such/folder", "no such folder"),
        ("serve {} --mesh tensor=2", "bad mesh item 'tensor=2'"),
        ("serve {} --mesh attn_dp=4 --hosts 2", "has 4 devices, but the hosts have 2"),
        ("serve {} --layers 3-1", "such as 0-3,7"),
        ("serve {} --backend gmm_tp --exchange all_to_all", "its exchange is gather"),
        ("serve {} --kernel fast", "kernel must be"),
        ("serve {} --tpu v6e:3x3", "v6e has no topology '3x3'"),
        ("serve {} --tpu v6e:4x4", "add --ray-address"),
        ("serve {} --ray-address nowhere", "no Ray head answers at nowhere"),
        ("serve {} --listen 0.0.0.0", "add --insecure"),
    ],
)
def test_a_mistake_is_one_line_and_starts_nothing(folder, arguments, cause):
    result = subprocess.run(
        [*COMMAND, *arguments.format(folder).split(), "--port", "0"], capture_output=True, text=True, timeout=120
    )
    assert result.returncode in (1, 2)
    assert cause in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
