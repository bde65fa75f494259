"""Every TPU path lowers, and its kernels are the ones in the record. This needs neither a TPU nor libtpu."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

import jax
import pytest

from benchmarks.tpu import matrix, record
from benchmarks.tpu.cases import Case, every_case, find, variants
from benchmarks.tpu.record import Entry
from moe_cluster.errors import ConfigError

CASES = every_case()
# Each chip, path, published layer, weight format and bucket is here at least once.
NAMES = [
    "v5e Mixtral-8x7B gmm_tp 128",
    "v5p Qwen3-30B-A3B gmm_ep-gather 2048",
    "v6e gpt-oss-120b mxfp4 fused_ep 128",
    "v6e 4x4 DeepSeek-V3 fp8 gmm_ep-all_to_all 2048",
    "v7x Qwen3-235B fused_ep 2048",
]
SAMPLE = [*(find(name, CASES) for name in NAMES), *variants()]
GRANITE = find("v5p granite gmm_ep-all_to_all 128", CASES)
PINNED = re.findall(r"^jax==([\d.]+)", (Path(__file__).parents[2] / "constraints.txt").read_text(), re.MULTILINE)


def sample_or_exhaustive(case):
    return pytest.param(case, id=str(case), marks=[] if case in SAMPLE else [pytest.mark.slow, pytest.mark.exhaustive])


@pytest.mark.parametrize("case", [sample_or_exhaustive(case) for case in CASES])
def test_a_case_lowers_to_the_recorded_kernels(case):
    fingerprints = record.fingerprints(case.lower())
    kernel = "moe_fused" if case.path == "fused_ep" else "moe_experts"
    assert (record.XLA_ALONE if case.choices.deterministic else kernel) in fingerprints
    if record.PATH.exists():
        advice = "a TPU kernel has changed. If you meant that, run `make tpu-record`, and mend docs/tpu.md's counts"
        assert fingerprints == record.read(record.PATH)[str(case)].fingerprints, advice
    else:  # Each JAX writes Mosaic in its own way. The versions that CI pins must have a record: see below.
        warnings.warn(f"JAX {jax.__version__} has no record, so its kernels were not compared", stacklevel=1)


def test_each_pinned_jax_has_a_record_of_every_case_and_the_docs_count_them():
    page = (Path(__file__).parents[2] / "docs/tpu.md").read_text()
    assert PINNED
    for version in PINNED:
        entries = record.read(record.PATH.with_name(f"jax-{version}.txt"))
        assert set(entries) == set(map(str, CASES)), f"JAX {version}: run `make tpu-record`"
        states = [entry.state for entry in entries.values()]
        assert f"| {version} | {states.count('compiled')} | {states.count('lowered')} |" in page


def test_the_all_to_all_program_has_two_ragged_all_to_alls_and_gathers_only_routes():
    text = GRANITE.lower().text
    assert text.count("@ragged_all_to_all") == 2
    gathered = re.findall(r"stablehlo\.all_gather.*-> tensor<(\w+)>", text)
    assert gathered
    assert all(result.endswith("xi32") for result in gathered), gathered


def test_a_bucket_that_the_mesh_cannot_split_is_refused():
    with pytest.raises(ConfigError, match="multiple of 16 tokens"):
        replace(GRANITE, tokens=24).lower()


def test_without_the_compiler_a_changed_kernel_stops_counting_as_compiled(monkeypatch):
    lowered, name = GRANITE.lower(), str(GRANITE)
    monkeypatch.setattr(matrix, "has_compiler", lambda: False)
    monkeypatch.setattr(Case, "lower", lambda _: lowered)
    now = record.fingerprints(lowered)
    for before, state in [(now, "compiled"), ("moe_experts:0", "lowered")]:
        matrix.renew(GRANITE, entries := {name: Entry(before, "compiled")})
        assert entries == {name: Entry(now, state)}
