import importlib.util
import json
import re
import subprocess
from dataclasses import replace

import pytest

from moe_cluster.formats import WeightFormat
from moe_cluster.planning.capacity import Question, lay_out
from moe_cluster.planning.chips import CHIPS, MACHINES, Slice, slice_of
from moe_cluster.planning.choosing import Needs, choose
from moe_cluster.planning.cost import Deployment, Path, estimate, link_seconds
from moe_cluster.planning.feeding import Engines, feed
from moe_cluster.planning.host_costs import Cost, HostCosts, RowCosts
from moe_cluster.planning.layout import weight_bytes
from moe_cluster.spec import ExpertSpec, Formats, LayerSpec, MeshShape, Routing
from tests.service import COMMAND

needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed")
QWEN3_235B = {
    "model_type": "qwen3_moe",
    "hidden_size": 4096,
    "moe_intermediate_size": 1536,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 94,
    "torch_dtype": "bfloat16",
}
SPEC = LayerSpec(4096, 128, Routing(8), ExpertSpec(1536))
FUSED, GATHER = Path("fused_ep", "all_to_all"), Path("gmm_ep", "gather")


@pytest.fixture
def plan(tmp_path):
    def run(*flags, config=QWEN3_235B):
        (tmp_path / "config.json").write_text(json.dumps(config))
        output = subprocess.check_output([*COMMAND, "plan", tmp_path, *flags], text=True)
        return json.loads(output) if "--json" in flags else output

    return run


def test_a_model_that_does_not_fit_is_told_the_smallest_slice_that_does(plan):
    report = plan("--tpu", "v5e:4x4", "--tokens", "8192", "--backend", "gmm_ep", "--exchange", "all_to_all", "--json")
    assert report["weight_bytes"] == 94 * (8 * 3 * 4096 * 1536 * 2 + 128 * 4096 * 4)
    assert (report["fits"], report["smallest_slice"], report["recommended_mesh"]) == (False, "v5e:4x8", None)
    # 512 tokens, to and from the 6.6 devices that each needs, less its own; and the routes.
    assert report["sent_bytes"] == pytest.approx(512 * 6.6 * 15 / 16 * 2 * 8192, rel=0.02)
    assert report["network_tokens_per_second"] == pytest.approx(12.5e9 / (2 * 8192) / 94)


def test_experts_that_do_not_divide_evenly_get_a_leaner_mesh(plan):
    uneven = QWEN3_235B | {"num_experts": 160}
    report = plan("--tpu", "v6e:8x16", "--tokens", "128", "--json", config=uneven)
    lean = MeshShape.parse(report["leaner_mesh"])
    assert 160 % lean.attn_dp == 0
    assert report["leaner_weight_bytes"] == 94 * (160 * 3 * 4096 * 1536 * 2 // 128 + 160 * 4096 * 4)
    assert f"--mesh {lean} holds" in plan("--tpu", "v6e:8x16", "--tokens", "128", config=uneven)
    assert plan("--tpu", "v6e:8x16", "--tokens", "128", "--json")["leaner_mesh"] is None


def test_the_front_ends_cost_grows_with_the_rows_and_it_is_never_the_faster_way(plan):
    small, large = (plan("--tpu", "v6e:4x8", "--tokens", tokens, "--json") for tokens in ("1024", "8192"))
    assert large["front_end_step_seconds"] / small["front_end_step_seconds"] == pytest.approx(8)
    assert large["front_end_tokens_per_second"] == pytest.approx(8192 / 94 / large["front_end_step_seconds"])
    assert large["front_end_tokens_per_second"] < large["fed_with_tls"]["tokens_per_second"]


def test_a_buyers_questions(plan):
    flags = "--tpu", "v6e:4x8", "--json", "--engine-batch", "32"
    near, far = plan(*flags, "--round-trip-ms", "0"), plan(*flags, "--round-trip-ms=2", "--price-per-chip-hour=2.5")
    assert far["fed"]["added_seconds_alone"] - near["fed"]["added_seconds_alone"] == pytest.approx(94 * 2e-3)
    assert far["fed"]["engines"] > near["fed"]["engines"] >= 2048 / 32
    assert far["fed"]["stage_tokens_per_second"]["chips"] == far["estimated_tokens_per_second"]
    assert far["price_per_million_tokens"] == pytest.approx(32 * 2.5 / 3600 * 1e6 / far["fed"]["tokens_per_second"])
    assert (near["price_per_million_tokens"], near["hosts"], near["machine_type"]) == (None, 8, "ct6e-standard-4t")


def test_a_slice_that_does_not_fit_has_no_price_and_no_speed(plan):
    flags = "--tpu", "v5e:4x4", "--price-per-chip-hour", "2"
    assert plan(*flags, "--json")["price_per_million_tokens"] is None
    assert not re.search("price|second|chip-hours", plan(*flags))


def test_the_text_needs_no_manual_and_grpc_never_reads_as_the_faster_way(plan):
    """This model's small rows leave the front-end with more room than the hosts have."""
    small = QWEN3_235B | {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 2}
    text = plan("--tpu", "v5e:1x1", "--tokens", "16", "--engine-batch", "4096", config=small)
    rates = [int(re.search(rf"{way}\D*([\d,]+)", text)[1].replace(",", "")) for way in ("our clients", "plain gRPC")]
    assert rates[1] <= rates[0]
    assert not re.search(r"\b(fed|sequencer|full ms|bucket|step|rows are|hbm)\b", text + plan())


def test_the_cheapest_slice_meets_both_needs_and_no_cheaper_one_does(plan):
    prices = {"v5e": 1.2, "v5p": 4.2, "v6e": 2.7}
    needs = "--max-added-ms", "450", "--tokens-per-second", "15000"
    flags = *needs, "--price-per-chip-hour", ",".join(f"{chip}={price}" for chip, price in prices.items())
    best = plan(*flags, "--json")["cheapest"]
    assert f"{best['tpu']} is the cheapest slice" in plan(*flags)

    report = plan("--tpu", best["tpu"], "--mesh", best["mesh"], "--tokens", str(best["max_batch_tokens"]), "--json")
    fed = report["fed_with_tls"]
    assert report["fits"] and fed["added_seconds_full"] <= 0.45 and fed["tokens_per_second"] >= 15000
    assert (fed["added_seconds_full"], fed["tokens_per_second"]) == (best["added_seconds"], best["tokens_per_second"])
    question = Question([replace(SPEC, dtype="bfloat16")] * 94, 16384, engines=Engines(rows="tls"))
    cheaper = [
        one for chip in prices for one in CHIPS[chip].slices() if one.chips * prices[chip] < best["price_per_hour"]
    ]
    assert cheaper and not any(choose(question, Needs(0.45, 15000), [one])["cheapest"] for one in cheaper)


@pytest.mark.parametrize(
    ("need", "words"), [("--max-added-ms=1", r"The least is [\d.]+ ms"), ("--tokens-per-second=1e7", r"\d+ replicas")]
)
def test_needs_that_no_slice_meets_get_the_nearest_and_a_failure(need, words, plan):
    with pytest.raises(subprocess.CalledProcessError) as raised:
        plan(need, "--tpu", "v6e:4x8")
    assert re.search(words, raised.value.output)


def test_without_a_slice_the_smallest_of_each_chip_are_compared(plan):
    reports = plan("--json", "--price-per-chip-hour", "v5p=4, v6e=3")
    assert [report["tpu"] for report in reports.values()] == ["v5e:4x8", "v5p:2x2x2", "v6e:4x4", "v7x:2x2x1"]
    assert [chip for chip, report in reports.items() if report["price_per_million_tokens"]] == ["v5p", "v6e"]
    table = plan(config=QWEN3_235B | {"num_hidden_layers": 1200})
    assert "v5e: none fits" in table and "\nv6e:16x16" in table


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--compile", "add --tpu"),
        ("--round-trip-ms=nan", "expected a number"),
        ("--price-per-chip-hour=2,70", "expected a number"),
        ("--price-per-chip-hour=v4=3", "for chips among"),
    ],
)
def test_a_mistaken_flag_is_named(flags, words, tmp_path):
    result = subprocess.run([*COMMAND, "plan", tmp_path, flags], capture_output=True, text=True)
    assert result.returncode and words in result.stderr


FREE = Cost(1e-15, 0, 0)


def fed_on(name, engines=Engines(), serial=FREE, total=FREE, sequencer=0):
    """With hosts that cost next to nothing, but for what is given."""
    slice, costs = Slice.parse(name), HostCosts(*[RowCosts(serial, total)] * 3, FREE, {1: sequencer})
    layout = lay_out(Question([SPEC] * 10, 8192), slice, MeshShape(attn_dp=slice.devices))
    return feed(layout.deployment, layout.buckets, 10, engines, costs)


def test_the_slowest_stage_bounds_the_slice():
    row = 2 * 4096 + 8 * 8
    assert fed_on("v6e:4x8")["share"] == 1
    for costs, bound, rows_per_second in (
        ({}, "network", 200e9 / 8 / row),
        ({"serial": Cost(0, 0, 1)}, "hosts", 1e9 / row),
        ({"serial": Cost(0, 1e-3, 0)}, "hosts", 64 / 1e-3),
        ({"total": Cost(0, 0, 90)}, "hosts", 1e9 / row),  # on 90 cores
        ({"serial": Cost(0.1, 0, 0), "sequencer": 0.1}, "hosts", 8192 / 0.2),
    ):
        fed = fed_on("v6e:2x4", **costs)
        assert (fed["bound"], fed["tokens_per_second"]) == (bound, pytest.approx(rows_per_second / 10))


def test_rows_enter_at_every_host_and_fp8_halves_their_bytes():
    one, eight = (fed_on(name, serial=Cost(0, 0, 10))["tokens_per_second"] for name in ("v6e:2x2", "v6e:4x8"))
    halved = fed_on("v6e:4x8", Engines(rows="fp8"), serial=Cost(0, 0, 10))["tokens_per_second"]
    assert (eight / one, halved / eight) == pytest.approx((8, 2), rel=0.01)


def test_a_request_that_our_client_cuts_costs_its_hosts_one_request_for_each_part():
    whole, cut = (fed_on("v6e:4x8", Engines(batch), serial=Cost(0, 1, 0))["tokens_per_second"] for batch in (64, 128))
    assert cut == pytest.approx(whole)


def test_a_lone_request_waits_for_all_the_work_on_its_bytes():
    free, costly = (fed_on("v6e:4x8", total=total)["added_seconds_alone"] for total in (FREE, Cost(0, 1e-3, 0)))
    assert costly - free == pytest.approx(10e-3, rel=0.02)


def test_a_batch_of_several_steps_waits_for_each():
    costs = {"serial": Cost(1, 0, 0)}
    one, three = (fed_on("v6e:2x2", Engines(8192 * n, 0), **costs)["added_seconds_alone"] for n in (1, 3))
    assert (one, three) == pytest.approx((10, 30), rel=0.02)


def test_every_slice_has_a_machine_type():
    assert {slice.machine for chip in CHIPS.values() for slice in chip.slices()} == set(MACHINES.values())


def test_spare_slots_count_against_the_fit():
    slice, mesh = Slice.parse("v5e:4x8"), MeshShape(attn_dp=32)
    plain, spare = (lay_out(Question([SPEC] * 94, 128, spare_slots=n), slice, mesh) for n in (0, 1))
    assert spare.weight_bytes - plain.weight_bytes == 94 * 3 * 4096 * 1536 * 2
    assert (plain.fits, spare.fits) == (True, False)


def test_the_kernels_padding_counts_against_the_fit(plan):
    report = plan("--tpu", "v5e:4x8", "--backend", "gmm_tp", "--json")  # a width of 48 a device, held as 128
    assert (report["fits"], report["weight_bytes"]) == (False, 94 * 128 * 4096 * (3 * 128 * 2 + 4))


def test_the_table_follows_the_checkpoints_format_and_marks_its_estimates(plan):
    fp8 = QWEN3_235B | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    table = plan("--tpu", "v5e:4x4", config=fp8)
    assert "94 MoE layers in fp8/128" in table
    assert "\nfits: 13.82 GiB" in table
    assert "estimates, not measurements" in table


@needs_libtpu
def test_compile_gives_the_compilers_figure_even_for_a_model_that_does_not_fit(plan):
    report = plan(
        "--tpu",
        "v7x:2x2x1",
        "--tokens",
        "2048",
        "--backend",
        "gmm_ep",
        "--compile",
        "--json",
        config=QWEN3_235B | {"num_hidden_layers": 400},
    )
    assert not report["fits"]
    assert 2**20 < report["temp_bytes"] < 4 * report["buffer_bytes"]


def test_a_small_step_waits_for_weights_and_a_large_one_for_links():
    deployment = Deployment(SPEC, Slice.parse("v6e:4x4"), MeshShape(attn_dp=16))
    small, large = estimate(deployment, FUSED, 512), estimate(deployment, FUSED, 65536)
    assert (small.bound, large.bound) == ("hbm", "links")
    assert small.hbm == pytest.approx(weight_bytes(SPEC, "gmm_ep", deployment.mesh) / 1638e9, rel=0.05)
    assert large.compute == pytest.approx(65536 * 8 * 6 * 4096 * 1536 / 16 / 918e12)


def test_gather_loses_to_the_all_to_all_as_the_slice_grows():
    def ratio(name):
        deployment = Deployment(SPEC, (slice := Slice.parse(name)), MeshShape(attn_dp=slice.devices))
        return estimate(deployment, GATHER, 8192).links / estimate(deployment, FUSED, 8192).links

    assert ratio("v5p:2x2x2") < 1 < ratio("v5p:4x4x4")


def test_the_link_model_against_a_published_all_to_all():
    """sglang-jax on 16 v7x chips: 4,096 rows of 8,192 values from each device, out and back, in FP8: 1.34 ms."""
    sent = 2 * 4096 * 8192 * 31 / 32
    assert link_seconds(sent, "all_to_all", Slice.parse("v7x:2x2x4")) == pytest.approx(1.34e-3, rel=0.05)


@needs_libtpu
@pytest.mark.parametrize("name", ["v5e:2x4", "v5p:2x2x2", "v6e:4x4", "v7x:2x2x2"])
def test_a_slice_is_recognised_from_its_devices(name):
    from moe_cluster.layer.offline import absent_devices

    devices = absent_devices(*name.split(":"))
    found = slice_of(devices[0].device_kind, [tuple(device.coords) for device in devices])
    assert (found, found.devices) == (Slice.parse(name), len(devices))


def test_slices_run_from_the_smallest_up():
    assert [slice.chips for slice in CHIPS["v7x"].slices()[:7]] == [4, 8, 16, 32, 64, 128, 192]


def test_rounded_activations_halve_the_compute_where_the_chip_and_the_weights_allow():
    def compute(chip, format, activations):
        spec = replace(SPEC, experts=ExpertSpec(1536, formats=Formats.all(format)))
        return estimate(Deployment(spec, Slice.parse(chip), MeshShape(attn_dp=16), activations), FUSED, 8192).compute

    for chip, format, activations, gain in [
        ("v6e:4x4", WeightFormat("int8"), "int8", 2),
        ("v7x:2x2x2", WeightFormat("fp8"), "fp8", 2),
        ("v7x:2x2x2", WeightFormat("fp8", 128), "fp8", 1),
        ("v6e:4x4", WeightFormat("fp8"), "fp8", 1),
    ]:
        assert compute(chip, format, None) == gain * compute(chip, format, activations)
