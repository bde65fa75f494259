"""The docs' snippets and the examples, against a live service."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from moe_cluster.checkpoint.families import BUILT_IN, REFUSED
from moe_cluster.checkpoint.methods import METHODS
from moe_cluster.checkpoint.quantize import TARGETS
from tests.checkpoints import GRANITE, write_tiny, write_tokenizer
from tests.service import Service

ROOT = Path(__file__).parent.parent


def snippets(page, language="python"):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tiny("granitemoe", folder := tmp_path_factory.mktemp("docs"), num_hidden_layers=4)
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def service(folder):
    with Service(folder) as service:
        yield service


@pytest.mark.parametrize(
    "page", ["README.md", "CHANGELOG.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    ("heading", "names"),
    [
        ("`model_type`", BUILT_IN),
        ("Refused `model_type`", REFUSED),
        ("`quant_method`", METHODS),
        ("`--quantize`", TARGETS),
    ],
)
def test_the_tables_of_models_list_what_the_code_has(heading, names):
    table = (ROOT / "docs/models.md").read_text().split(f"\n| {heading} |")[1].split("\n\n")[0]
    first_column = " ".join(row.split("|")[1] for row in table.splitlines()[1:])
    assert sorted(re.findall("`(.*?)`", first_column)) == sorted(names)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/jax.md", "docs/transformers.md"])
def test_snippets_run(page, folder, service):
    code = "\n".join(snippets(page)).replace(GRANITE, str(folder)).replace("localhost:50051", service.address)
    assert "moe_cluster" in code
    exec(code, {})


@pytest.mark.slow
def test_a_client_on_bare_stubs(service, tmp_path):
    outputs = (f"--{kind}_out={tmp_path}" for kind in ("python", "grpc_python"))
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/proto/moe_cluster/v1", *outputs, "moe.proto"], check=True
    )
    command = [sys.executable, ROOT / "examples/bare_stubs.py", service.address]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True)
    np.testing.assert_array_equal(np.array(printed.split(), float), service.client.forward(0, np.ones(64, np.float32)))


@pytest.mark.slow
def test_overlapping_micro_batches_changes_no_answer(service):
    printed = subprocess.check_output([sys.executable, ROOT / "examples/overlap.py", service.address], text=True)
    assert float(printed.split()[-1]) < 1e-3


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_through_reflection(service):
    x = np.ones(64, np.float32)
    request = {"layer": 1, "x": {"dtype": "DTYPE_FLOAT32", "shape": [64], "data": base64.b64encode(x).decode()}}
    command = ["grpcurl", "-plaintext", "-d", json.dumps(request), service.address, "moe_cluster.v1.MoeCluster/Forward"]
    reply = json.loads(subprocess.check_output(command))
    assert base64.b64decode(reply["y"]["data"]) == service.client.forward(1, x).tobytes()
