"""`load(...).update`."""

import shutil
import threading

import numpy as np
import pytest
import torch

import moe_cluster
from moe_cluster.runtime import memory
from moe_cluster.runtime.host import Runtime
from tests.adapters import STACKS, train
from tests.checkpoints import edit_tensors, tiny_model, write_tiny
from tests.serving.test_weights import running

X = np.random.default_rng(0).normal(size=(20, 64)).astype(np.float32)
LAYERS = 0, 2


def load(folder, mesh="data=1", **options):
    return moe_cluster.load(folder, mesh=mesh, max_batch_tokens=16, **options)


def answers(experts):
    return tuple(experts.forward(layer, X).tobytes() for layer in LAYERS)


def edited(base, folder, edit, part=".experts."):
    edit_tensors(shutil.copytree(base, folder), lambda name, tensor: {name: edit(tensor)} if part in name else None)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    write_tiny("qwen3_moe", folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture
def tuned(base, tmp_path):
    return edited(base, tmp_path / "tuned", lambda tensor: 2 * tensor)


@pytest.fixture(params=["with room", "without room"])
def has_room(request, monkeypatch):
    monkeypatch.setattr(memory, "can_spare", lambda _: request.param == "with room")
    return request.param == "with room"


@pytest.mark.parametrize("mesh", ["data=1", "attn_dp=2,model=2"])
def test_it_gives_what_a_fresh_load_gives(base, tuned, has_room, mesh):
    experts, fresh = load(base, mesh), load(tuned, mesh)
    runtime = experts.runtime
    assert [layer["skipped"] for layer in experts.update(tuned)] == [False, False]
    assert (answers(experts), experts.describe()) == (answers(fresh), fresh.describe())
    assert (experts.runtime is runtime) == has_room


def test_a_fault_in_the_last_layer_or_an_interrupt_changes_nothing(base, tuned, tmp_path, has_room):
    experts = load(base)
    before = answers(experts), experts.describe()
    with pytest.raises(moe_cluster.CheckpointError, match="NaN"):
        experts.update(edited(tuned, tmp_path / "bad", with_a_nan, "2.mlp.experts.7.down"))

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        experts.update(tuned, on_progress=interrupt)
    assert (answers(experts), experts.describe()) == before


def with_a_nan(tensor):
    tensor = tensor.clone()
    tensor[-1, -1] = torch.nan
    return tensor


def test_a_reload_that_fails_ends_on_the_old_weights(base, tuned, monkeypatch):
    monkeypatch.setattr(memory, "can_spare", lambda _: False)
    experts = load(base)
    before = answers(experts), experts.describe()
    with pytest.raises(moe_cluster.CheckpointError, match="No such file"):
        experts.update(tuned, on_progress=lambda layer: layer["done"] == 2 and shutil.rmtree(tuned))
    assert (answers(experts), experts.describe()) == before


def test_a_reload_that_is_interrupted_frees_its_layers_before_the_old_ones_return(base, tuned, monkeypatch):
    monkeypatch.setattr(memory, "can_spare", lambda _: False)
    experts, load_layer, runtimes = load(base), Runtime.load, []
    before = answers(experts)

    def load_or_stop(runtime, layer, *rest):
        assert not any(other.weights.layers for other in runtimes if other is not runtime)
        runtimes.append(runtime)
        if len(runtimes) == 2:
            raise KeyboardInterrupt
        load_layer(runtime, layer, *rest)

    monkeypatch.setattr(Runtime, "load", load_or_stop)
    with pytest.raises(KeyboardInterrupt):
        experts.update(tuned)
    assert answers(experts) == before


def test_the_same_layer_may_be_called_just_before_and_just_after_an_update(base, tuned):
    experts = load(base)
    before = experts.forward(0, X)
    experts.update(tuned)
    assert not np.array_equal(experts.forward(0, X), before)


def test_other_threads_passes_neither_fail_nor_mix(base, tuned, has_room):
    experts = load(base)
    whole = {answers(experts), answers(load(tuned))}
    with running(*[lambda: answers(experts)] * 2) as results:
        for folder in (tuned, base) * 2:
            experts.update(folder)
    assert set(results) == whole


def test_a_pass_with_an_update_in_its_middle_raises(base, tuned):
    experts = load(base)
    experts.forward(0, X)
    (updating := threading.Thread(target=experts.update, args=(tuned,))).start()
    updating.join()
    with pytest.raises(moe_cluster.WeightsChangedError, match="in the middle of a pass"):
        experts.forward(2, X)
    assert answers(experts) == answers(load(tuned))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_first_adapter_widens_the_weights_that_float32_holds_in_16_bits(tmp_path):
    tiny_model("qwen3_moe").bfloat16().save_pretrained(base := tmp_path / "base")
    train(tiny_model("qwen3_moe"), lora := tmp_path / "lora", target_parameters=STACKS)
    experts = load(base, dtype="float32")
    for adapter, held in ((lora, "float32"), (None, "bfloat16")):
        experts.update(base, adapter=adapter)
        assert experts.describe().layer(2).weight_format == held
        assert answers(experts) == answers(load(base, dtype="float32", adapter=adapter))
