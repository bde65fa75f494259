"""The start-up probe and the tuner, on real runtimes in this process."""

import asyncio
import json
import threading
import time
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest

from moe_cluster import ClusterError, ConfigError, InternalError
from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.kernels.tpu.grouped import PallasKernel
from moe_cluster.kernels.xla import XlaKernel
from moe_cluster.layer import Choices, forward, plan
from moe_cluster.planning.cost import Path
from moe_cluster.runtime.host import Runtime
from moe_cluster.runtime.options import RuntimeOptions
from moe_cluster.runtime.warmup import probe
from moe_cluster.runtime.warmup.autotune import HostDied, PathChoices, PathFailed, warm_up
from moe_cluster.runtime.warmup.host import Warmup
from moe_cluster.runtime.warmup.tuning_cache import ExclusionCache, TuningCache
from moe_cluster.spec import MeshShape
from moe_cluster.wire.steps import Step
from tests import census, reference
from tests.checkpoints import write_tiny
from tests.layer.test_suite import AWKWARD, BLOCKS
from tests.layers import random_layer

GATHER, ALL_TO_ALL = Path("gmm_ep", "gather"), Path("gmm_ep", "all_to_all")


class OneHost:
    def __init__(self, folder, choices=Choices(), mesh="attn_dp=2", seconds=None, layer=0, quantize=None):
        shape = MeshShape.parse(mesh)
        model = open_model(folder, ModelOptions(layers=(layer,), quantize=quantize))
        self.runtime = Runtime(
            model, RuntimeOptions(shape, choices, max_batch_tokens=16), jax.devices()[: shape.devices]
        )
        self.warmup, self.calls, self.seconds = Warmup(self.runtime, {}), [], seconds

    async def each(self, method, *arguments):
        method = method.__name__
        self.calls.append(method)
        if method == "time" and self.seconds:  # as two hosts might report
            return [by_path[arguments[1]] for by_path in self.seconds]
        return [getattr(self.warmup, method)(*arguments)]

    def start(self, cache, choices=None):
        choices = choices or PathChoices()
        asyncio.run(warm_up(self, choices, str(cache)))
        return choices


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tiny("qwen2_moe", folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def broken_all_to_all(monkeypatch):
    """Loses one row."""
    usual = forward.all_to_all_experts
    monkeypatch.setattr(forward, "all_to_all_experts", lambda *arguments: usual(*arguments).at[-1].set(0))


@pytest.mark.parametrize("spec", [AWKWARD, *BLOCKS.values()], ids=["awkward", *BLOCKS])
def test_the_probes_parts_add_up_to_the_reference(spec):
    host = random_layer(spec)
    hosts = [probe.Probe(host, spec) for _ in range(3)]
    for reader, width in zip(hosts, (slice(0, 16), slice(16, 999), slice(16, 999)), strict=True):  # one is a replica
        for index in range(spec.num_experts):
            reader.expert(index, width)
        if spec.shared:
            reader.shared(width)

    expected, (x, logits) = probe.Expected.of(reader.parts for reader in hosts), hosts[0].inputs["logits"]

    assert reference.row_error(expected.whole, reference.layer(x, host, spec)) < 1e-5
    assert reference.row_error(expected.routed, reference.layer(x, host, spec, logits)) < 1e-5


def test_the_slowest_host_decides_and_later_starts_reuse_the_results(folder, tmp_path):
    first = OneHost(folder, seconds=[{GATHER: 2, ALL_TO_ALL: 1}, {GATHER: 2, ALL_TO_ALL: 3}])
    choices = first.start(tmp_path)
    assert first.runtime.paths == {16: GATHER}
    assert choices.chosen[16][1].startswith("timed at 2e+03 ms, against 3e+03")

    first.calls.clear()
    first.start(tmp_path, choices)  # a new generation
    assert first.calls == ["candidates", "compile", "load", "adopt"]

    first.calls.clear()
    assert first.start(tmp_path).chosen == choices.chosen  # a new service
    assert "check" in first.calls
    assert "time" not in first.calls


def test_timings_are_kept_by_mesh_and_shape(folder):
    keys = {OneHost(folder, mesh=mesh).warmup.candidates().key for mesh in ("attn_dp=2", "attn_dp=2", "attn_dp=4")}
    assert len(keys) == 2


def test_the_tuning_files_format_and_files_that_cannot_be_used(tmp_path, caplog):
    cache = TuningCache(str(tmp_path), "key")
    cache.write({16: {GATHER: 0.5}})
    (file,) = (tmp_path / "tuning").iterdir()
    row = {"bucket": 16, "backend": "gmm_ep", "exchange": "gather", "seconds": 0.5}
    assert json.loads(file.read_text()) == {"version": 1, "timings": [row]}
    assert cache.read() == {16: {GATHER: 0.5}}
    for text in ('{"version": 2}', "{", "[]"):
        file.write_text(text)
        assert cache.read() == {}
    assert caplog.text.count("timing again") == 3


def test_a_wrong_path_is_kept_out_of_service_and_reported(folder, tmp_path, broken_all_to_all):
    host = OneHost(folder)
    status = host.start(tmp_path)
    assert host.runtime.paths == {16: GATHER}
    assert list(status.excluded) == [ALL_TO_ALL]
    assert status.excluded[ALL_TO_ALL].startswith("was wrong by")
    assert "time" not in host.calls
    assert OneHost(folder).start(tmp_path).excluded[ALL_TO_ALL].startswith(f"{status.excluded[ALL_TO_ALL]}, at ")


def test_a_wrong_path_that_was_asked_for_by_name_stops_start_up(folder, tmp_path, broken_all_to_all):
    with pytest.raises(ClusterError, match="no path passed the start-up check: gmm_ep with all_to_all was wrong"):
        start_as_a_supervisor(folder, tmp_path, Choices(exchange="all_to_all"))
    assert not list(tmp_path.glob("excluded/*")), "a failure with every kernel must not be held against any"


def test_a_host_must_die_twice_on_a_path_before_the_path_is_blamed(folder, tmp_path):
    def die(*_):
        raise HostDied("host 1 died")

    host, choices = OneHost(folder), PathChoices()
    host.warmup.compile = die
    for blamed in ([], [ALL_TO_ALL]):
        with pytest.raises(PathFailed):
            host.start(tmp_path, choices)
        assert list(choices.excluded) == blamed


def test_the_interpreter_is_never_a_rival(folder):
    assert set(OneHost(folder).runtime.rank_paths(16)) == {GATHER, ALL_TO_ALL}
    assert list(OneHost(folder, Choices("fused_ep")).runtime.rank_paths(16)) == [Path("fused_ep", "all_to_all")]
    assert len(OneHost(folder, Choices(kernel="pallas")).runtime.rank_paths(16)) == 1


@pytest.mark.parametrize(
    ("model_type", "choices", "mesh"),
    [
        ("nemotron_h", Choices(exchange="all_to_all"), "attn_dp=2,model=2"),
        pytest.param("muse_spark", Choices(), "attn_dp=2,model=2", marks=(pytest.mark.slow, pytest.mark.exhaustive)),
        *(
            pytest.param(name, *how, marks=(pytest.mark.slow, pytest.mark.exhaustive))
            for name in ("nemotron_h", "ergo", "longcat_flash", "deepseek_v4", "phimoe", "laguna", "cohere2_moe")
            for how in (
                (Choices(), "attn_dp=2,expert=2"),
                (Choices("gmm_tp"), "attn_dp=2"),
                (Choices("fused_ep"), "attn_dp=2"),
            )
        ),
    ],
)
def test_the_rarer_forms_pass_the_probe_on_a_mesh(model_type, choices, mesh, tmp_path):
    """The probe is NumPy's answer, and the census holds the layer on one device to transformers'."""
    census.build(model_type).save_pretrained(tmp_path)
    last = max(open_model(tmp_path).specs)
    assert not OneHost(tmp_path, choices, mesh, layer=last).start(tmp_path / "cache").excluded


def fail(*_):
    raise NotImplementedError("Mosaic failed to compile TPU kernel")


def forget_a_row(kernel, *arguments):
    return XlaKernel().experts(*arguments).at[0].set(0)


@pytest.fixture
def with_pallas(monkeypatch):
    """`auto` takes the TPU's kernel, whose work is done by the function that is given."""

    def install(experts):
        monkeypatch.setattr(
            plan, "select_kernel", lambda name, *_: XlaKernel() if name == "xla" else PallasKernel(True)
        )
        monkeypatch.setattr(PallasKernel, "pack", XlaKernel.pack)
        monkeypatch.setattr(PallasKernel, "experts", experts)

    return install


def start_as_a_supervisor(folder, cache, choices=Choices(exchange="gather")):
    """Returns each generation's host, and what they have found out."""
    hosts, found = [], PathChoices()
    while len(hosts) < 5:
        hosts.append(OneHost(folder, replace(choices, kernel="xla") if found.rejected_kernel else choices))
        with suppress(PathFailed):
            return hosts, hosts[-1].start(cache, found)
    pytest.fail("it is in a loop")


@pytest.mark.parametrize(("fault", "words"), [(fail, "did not compile"), (forget_a_row, "was wrong")])
def test_a_kernel_that_fails_is_replaced_and_the_next_service_remembers(fault, words, folder, tmp_path, with_pallas):
    with_pallas(fault)
    hosts, found = start_as_a_supervisor(folder, tmp_path)
    assert [host.runtime.sharding.plan.kernel.name for host in hosts] == ["pallas (interpreted)", "xla"]
    (line,) = found.report()
    assert line.startswith(f"the pallas (interpreted) kernel: gmm_ep with gather {words}")

    hosts, found = start_as_a_supervisor(folder, tmp_path)
    assert hosts[0].calls == ["candidates"] and words in found.rejected_kernel


def test_an_exclusion_is_forgotten_after_a_week(tmp_path, monkeypatch):
    (cache := ExclusionCache(str(tmp_path), "key")).add(GATHER, "hung")
    cache.add(ALL_TO_ALL, "was wrong")
    assert [why.split(", at ")[0] for why in cache.read().values()] == ["hung", "was wrong"]
    monkeypatch.setattr(time, "time", lambda now=time.time(): now + 8 * 24 * 3600)
    assert cache.read() == {}


def test_a_kernel_that_was_asked_for_by_name_is_not_replaced_and_costs_no_load(folder, tmp_path, with_pallas):
    with_pallas(fail)
    host = OneHost(folder, Choices(exchange="gather", kernel="pallas"))
    with pytest.raises(ClusterError, match=r"no path passed the start-up check: .*NotImplementedError: Mosaic"):
        host.start(tmp_path)
    assert "load" not in host.calls


def test_a_failure_of_a_programs_first_empty_step_is_blamed_on_its_path(folder, tmp_path):
    def hang(paths):
        raise ClusterError("the hosts made no progress warming up")

    host, found = OneHost(folder, seconds=[{GATHER: 2, ALL_TO_ALL: 1}]), PathChoices()
    host.warmup.adopt = hang
    with pytest.raises(PathFailed):
        host.start(tmp_path, found)
    assert (list(found.excluded), found.chosen) == ([ALL_TO_ALL], {})


def test_in_the_callers_process_auto_falls_back_when_pallas_does_not_compile(folder, with_pallas):
    with_pallas(fail)
    runtime = OneHost(folder, Choices(exchange="gather")).runtime
    runtime.settle_kernel()
    assert runtime.sharding.plan.kernel.name.startswith("xla (because pallas did not compile for layer 0")


def test_a_path_that_does_not_compile_costs_no_second_load(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(forward, "all_to_all_experts", None)
    host = OneHost(folder)
    assert host.start(tmp_path).excluded[ALL_TO_ALL].startswith("did not compile")
    assert (host.runtime.paths, host.calls.count("load")) == ({16: GATHER}, 1)


def test_rounded_activations_pass_the_check_and_a_lost_row_still_does_not(tmp_path, broken_all_to_all):
    write_tiny("qwen2_moe", tmp_path)
    host = OneHost(tmp_path, Choices(activations="int8"), quantize="int4")
    assert list(host.start(tmp_path / "cache").excluded) == [ALL_TO_ALL]


def test_an_accelerator_needs_room_for_a_step_and_a_moving_layer(folder, monkeypatch):
    runtime = OneHost(folder).runtime
    weights = runtime.weights.bytes_per_device  # of its one layer

    def require_room(limit, moves):
        device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": limit}, device_kind="TPU v6 lite")
        monkeypatch.setattr(runtime.sharding, "tokens", SimpleNamespace(addressable_devices=[device]))
        runtime.require_room(moves)

    require_room(2 * weights, moves=False), require_room(3 * weights, moves=True)
    for limit, moves in ((weights + 1, False), (2 * weights + 1, True)):
        with pytest.raises(ConfigError, match="for a step's buffers and a moving layer"):
            require_room(limit, moves)


def test_a_move_that_hangs_ends_in_time_and_is_never_swapped_in(folder):
    runtime = Runtime(
        model := open_model(folder), RuntimeOptions(MeshShape(attn_dp=2), move_seconds=0.2), jax.devices()[:2]
    )
    runtime.load(0, model.reader(0))
    release, placement = threading.Event(), runtime.weights.layers[0].placement[::-1]
    hanging = SimpleNamespace(reader=lambda layer: release.wait() and model.reader(layer))
    with pytest.raises(ClusterError, match=r"did not read layer 0 within 0\.2 s"):
        runtime.prepare(0, placement, 1, hanging)
    with pytest.raises(ClusterError, match="still reading"):
        runtime.prepare(0, placement, 1, model)
    release.set()
    time.sleep(0.5)
    with pytest.raises(InternalError, match="has not prepared"):
        runtime.start(Step(0, "router", 16, 1), {})


def test_only_the_layers_that_round_their_rows_get_the_loose_check(tmp_path):
    write_tiny("qwen3_moe", tmp_path)
    model = open_model(tmp_path)
    rounded = open_model(tmp_path, ModelOptions(quantize="int8")).specs[2]
    options = RuntimeOptions(MeshShape(), Choices(activations="int8"), max_batch_tokens=16)
    runtime = Runtime(replace(model, specs={0: model.specs[0], 2: rounded}), options, jax.devices()[:1])
    assert Warmup(runtime, {}).candidates().tolerances == {0: probe.TOLERANCE["float32"], 2: probe.TOLERANCE["int8"]}
