"""A sample of `python -m benchmarks.tpu.matrix`: the real TPU compiler, for chips that are not here."""

import importlib.util
import math
import re

import jax
import pytest

from benchmarks.tpu import memory
from benchmarks.tpu.cases import find, published, variants
from moe_cluster.errors import ConfigError
from moe_cluster.layer.offline import absent_devices

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="libtpu is not installed"),
    pytest.mark.skipif(jax.default_backend() == "tpu", reason="libtpu is in use for the real chips"),
]


def compiled(name, cases=None):
    return find(name, cases or published()).compile()


def results_of(operation, text):
    """The type of each such instruction, such as `bf16[8,128]`."""
    return re.findall(rf"= \(?(\w+\[[\d,]*\])[^=]* {operation}(?:-done)?\(", text)


def test_the_all_to_all_program_has_a_ragged_all_to_all_and_gathers_only_routes():
    text = compiled("v5p granite gmm_ep-all_to_all 128").text
    assert len(results_of("ragged-all-to-all", text)) == 2
    gathered = results_of("all-gather", text) + results_of("all-reduce", text)
    assert gathered
    assert all(result.startswith("s32") for result in gathered), gathered
    assert "moe_experts" in text


def test_mxfp4_compiles_for_a_chip_without_an_fp4_type_and_no_step_copies_its_weights():
    layer = compiled("v6e gpt-oss-120b mxfp4 fused_ep 128")
    assert "moe_fused" in layer.text
    assert layer.temp_bytes < 2880 * 2880 // 2  # one matrix of one expert


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v7x Qwen3-235B fused_ep", "v6e Qwen3-235B gmm_ep-all_to_all"])
def test_temp_memory_at_8192_tokens(name):
    case = find(name, memory.cases())
    assert 0 < case.compile().temp_bytes <= memory.temp_limit(case)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["odd-bfloat16", "odd-float32", "fused_ep spare_slots=1"])
def test_the_formats_and_options_that_no_published_layer_has(name):
    assert "moe_" in compiled(name, variants()).text


@pytest.mark.parametrize(
    ("chip", "topology", "cause"), [("v4", "2x2x2", "chip must be"), ("v7x", "4x4", "looks like 2x2x2")]
)
def test_a_slice_that_does_not_exist_is_refused(chip, topology, cause):
    with pytest.raises(ConfigError, match=cause):
        absent_devices(chip, topology)


@pytest.mark.slow
def test_an_fp8_dispatch_sends_a_byte_for_each_value():
    sent = results_of("ragged-all-to-all", compiled("fp8_dispatch", variants()).text)
    (words,) = (result for result in sent if result.startswith("u32"))
    assert math.prod(map(int, words[4:-1].split(",")[1:])) <= 1024 // 4 + 128  # the scale takes a lane row of its own


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_deterministic_layer_compiles():
    text = compiled("deterministic", variants()).text
    assert results_of("all-to-all", text)
    assert not results_of("reduce-scatter", text)
