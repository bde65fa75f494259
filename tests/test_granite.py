"""The real model, served by two hosts of two devices."""

import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers

from moe_cluster.integrations.transformers import from_pretrained
from tests.checkpoints import GRANITE, block_output, moe_blocks
from tests.reference import row_error
from tests.service import COMMAND, Service

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

CHAPTERS = ("execmodel", "objects", "exceptions", "import")  # of Python's language reference
# VmHWM, since getrusage would count the memory that this process had when it forked.
CLIENT = """
import re, sys, torch
from moe_cluster.integrations.transformers import from_pretrained
from_pretrained(*sys.argv[1:]).generate(torch.tensor([[1318, 18926, 432]]), max_new_tokens=4)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def documented(pattern):
    """A bound that the manual states, so that the two cannot drift apart."""
    return float(re.search(pattern, (Path(__file__).parents[1] / "docs/performance.md").read_text())[1])


@pytest.fixture(scope="module")
def service():
    flags = "--hosts", 2, "--devices-per-host", 2, "--exchange", "all_to_all", "--max-batch-tokens", 64
    with Service(GRANITE, *flags) as service:
        yield service


@pytest.fixture(scope="module")
def stock():
    return transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)


def test_every_layer_matches_transformers_float32_block(service, stock):
    errors = []
    for layer, block in moe_blocks(stock).items():
        assert service.client.forward(layer, np.zeros((0, 1024), np.float32)).shape == (0, 1024)
        for tokens in (1, 3, 24, 129):
            x = np.random.default_rng([layer, tokens]).normal(size=(tokens, 1024)).astype(ml_dtypes.bfloat16)
            errors.append(row_error(service.client.forward(layer, x), block_output(block, x)))
    print(f"worst row error {max(errors):.2g}")
    assert max(errors) < documented(r"Every layer is within ([\d.]+) of")


@torch.no_grad()
def test_logits_are_as_close_to_float32_as_transformers_own_bfloat16(service, stock):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    ids = torch.tensor([tokenizer.encode(" ".join(topics[name].split()))[:48] for name in CHAPTERS])
    right, theirs = stock(ids).logits, transformers.AutoModelForCausalLM.from_pretrained(GRANITE)(ids).logits.float()
    ours, ours_in_float32 = (from_pretrained(GRANITE, service.client, dtype=d)(ids).logits for d in ("auto", "float32"))

    def errors(name, actual, expected):
        rows = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
        print(f"{name}: mean {rows.mean():.4f}, median {rows.median():.4f}")
        return rows

    bar = errors("stock bfloat16 against float32", theirs, right)
    assert errors("ours, float32 attention, against float32", ours_in_float32, right).mean() < bar.mean()
    # Now both errors are mostly bfloat16 attention's: they are equal but for chance, in which near-tied routes flip.
    assert errors("ours, bfloat16 attention, against float32", ours, right).median() < 1.25 * bar.median()
    assert errors("ours against stock, both bfloat16", ours, theirs).mean() < 1.25 * bar.mean()


def test_each_host_read_half_of_the_experts(service):
    experts, routers = 24 * 32 * 3 * 1024 * 512 * 2, 24 * 32 * 1024 * 2
    for host in service.replica()["hosts"]:
        assert experts / 2 <= host["bytes_read"] <= experts / 2 + 2 * routers


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_client_stays_under_a_gigabyte(service):
    peak = 1024 * int(subprocess.check_output([sys.executable, "-c", CLIENT, GRANITE, service.address]))
    print(f"client peak {peak / 1e6:.0f} MB")
    assert peak < 1e9


def test_generate_answers_a_question(service):
    command = [*COMMAND, "generate", GRANITE, "What is the capital of France?", "--address", service.address]
    result = subprocess.run([*command, "--max-new-tokens", "12"], capture_output=True, text=True)
    assert "Paris" in result.stdout, result
    assert "tokens/s" in result.stderr
