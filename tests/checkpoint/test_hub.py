"""Remote stores: the hub's limits and signed addresses, a bucket, and what an engine downloads."""

import logging
import os
import pickle
import subprocess
import sys
import time

import huggingface_hub
import numpy as np
import pytest
import torch

import moe_cluster
from benchmarks.stores import MockStore, bucket_environment
from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.checkpoint.tensors import Range, merge_neighbours
from moe_cluster.integrations.transformers import from_pretrained
from moe_cluster.runtime.host import Runtime
from moe_cluster.runtime.options import RuntimeOptions
from tests.checkpoint.test_export import export
from tests.checkpoints import edit_tensors, tiny_model, write_tiny, write_tokenizer
from tests.hub import use_hub

NAME = "acme/tiny"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A gated model in several files, most of which is experts."""
    model = tiny_model("qwen3_moe", moe_intermediate_size=512)
    model.save_pretrained(folder := tmp_path / "hub", max_shard_size="2MB")
    with MockStore(folder, token="secret") as store:
        use_hub(store.url, tmp_path, monkeypatch)
        monkeypatch.setenv("HF_TOKEN", "secret")
        yield store


def load_as_a_host(model):
    runtime = Runtime(pickle.loads(pickle.dumps(model)), RuntimeOptions())
    list(runtime.load_all({}))


def test_two_hosts_cost_no_resolver_request_and_an_expert_is_one_range(hub):
    for file in hub.folder.iterdir():  # transformers' own shards part an expert's matrices, as few on the hub do.
        file.unlink()
    write_tiny("qwen3_moe", hub.folder)
    model = open_model(NAME)
    assert model.layer_infos() == open_model(hub.folder).layer_infos()
    before, hub.sent[:] = hub.resolved.copy(), []
    for _ in range(2):
        load_as_a_host(model)
    assert hub.resolved == before
    assert max(before.values()) == 2
    assert {count for file, count in before.items() if file.endswith(".safetensors")} == {1}
    experts = sum(spec.num_experts for spec in model.specs.values())
    assert len(hub.sent) == 2 * (experts + len(model.specs))  # with the routers


def test_an_expired_address_is_renewed_once_by_all_of_a_hosts_threads(hub):
    (model := open_model(NAME)).layer_infos()
    hub.signature += 1
    hub.resolved.clear()
    load_as_a_host(model)
    assert hub.refusals[403]
    assert set(hub.resolved.values()) == {1}


def test_a_429_is_waited_out_for_as_long_as_it_says(hub):
    model = open_model(NAME, ModelOptions(layers=(0,)))
    hub.signature, hub.limit, hub._window[:] = 1, (1, 2), [time.monotonic()]
    model.reader(0).router()
    assert hub.refusals[429] == 1


def test_an_error_does_not_show_a_signed_address(hub):
    model = open_model(NAME)
    for file in hub.folder.glob("*.safetensors"):
        file.unlink()
    with pytest.raises(moe_cluster.CheckpointError, match=r"acme/tiny/model.*404") as raised:
        model.reader(0).router()
    assert "signature" not in str(raised.value)
    record = logging.makeLogRecord({"msg": "retrying GET %s now", "args": ("http://store/file?signature=0",)})
    logging.getLogger("huggingface_hub.utils._http").filter(record)
    assert record.getMessage() == "retrying GET http://store/file now"


def test_only_ranges_that_touch_in_one_file_are_merged():
    given = [("a", 8, 12), ("b", 12, 20), ("a", 0, 8), ("a", 2, 3), ("a", 13, 14), ("a", 30, 30)]
    assert merge_neighbours(Range(*one) for one in given) == [("a", 0, 12), ("a", 13, 14), ("b", 12, 20)]


def test_an_engine_downloads_no_experts_and_needs_no_hub_the_next_time(hub, monkeypatch):
    experts, ids = moe_cluster.load(hub.folder, mesh="data=1"), torch.arange(9)[None]
    right = from_pretrained(hub.folder, experts)(ids).logits
    model = from_pretrained(NAME, experts)
    assert torch.equal(model(ids).logits, right)
    assert model.name_or_path == model.config.name_or_path == NAME
    assert sum(hub.sent) < 0.15 * sum(file.stat().st_size for file in hub.folder.iterdir())

    assert not huggingface_hub.scan_cache_dir().warnings
    hub.sent.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(from_pretrained(NAME, experts)(ids).logits, right)
    assert not hub.sent


def test_an_engine_downloads_the_experts_that_it_keeps_and_no_others(hub):
    experts, ids = moe_cluster.load(hub.folder, mesh="data=1"), torch.arange(9)[None]
    right = from_pretrained(hub.folder, experts)(ids).logits
    torch.testing.assert_close(from_pretrained(NAME, experts, keep_layers=[0])(ids).logits, right, atol=1e-3, rtol=0)
    assert 0.4 < sum(hub.sent) / sum(file.stat().st_size for file in hub.folder.iterdir()) < 0.65
    assert torch.equal(from_pretrained(NAME, experts)(ids).logits, right)


def test_without_the_experts_an_engine_still_knows_a_fine_tune_of_one(hub, tmp_path):
    write_tiny("qwen3_moe", tuned := tmp_path / "tuned", moe_intermediate_size=512)
    edit_tensors(tuned, lambda name, tensor: {name: 2 * tensor} if "0.mlp.experts.3.up" in name else None)
    with pytest.raises(moe_cluster.ConfigError, match=rf"other experts .* than {NAME}: in layer 0"):
        from_pretrained(NAME, moe_cluster.load(tuned, mesh="data=1"))


def test_a_bucket_is_read_directly(tmp_path):
    write_tiny("granitemoe", tmp_path)
    x = np.ones((3, 64), np.float32)
    program = (
        "import moe_cluster as m, numpy as n; print(m.load('gs://b/tiny').forward(1, n.ones((3, 64), 'f')).tolist())"
    )
    with MockStore(tmp_path) as store:
        environment = os.environ | bucket_environment(store.url)
        printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == str(moe_cluster.load(tmp_path).forward(1, x).tolist())


def test_an_engine_keeps_to_its_cache_dir(hub, tmp_path):
    from_pretrained(NAME, moe_cluster.load(hub.folder, mesh="data=1"), cache_dir=tmp_path / "own")
    assert list((tmp_path / "own").rglob("expert_digests.json"))
    assert not (tmp_path / "cache").exists()


def test_token_false_sends_none(hub):
    hub.token = None
    model = open_model(NAME, ModelOptions(token=False))
    model.layer_infos()
    model.download()
    from_pretrained(NAME, moe_cluster.load(hub.folder, mesh="data=1"), token=False, cache_dir=hub.folder.parent / "own")
    assert hub.resolved and not hub.authorised
    assert open_model(NAME).layer_infos() and hub.authorised


@pytest.mark.parametrize("is_told", [True, False], ids=["HF_HUB_OFFLINE", "no answer"])
def test_a_whole_cache_exports_without_the_hub(is_told, hub, tmp_path, monkeypatch):
    write_tokenizer(hub.folder)
    for file in hub.folder.iterdir():
        huggingface_hub.hf_hub_download(NAME, file.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_told)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the library's tries
    hub.signature = -1
    export(NAME, out := tmp_path / "out", "--without-experts")
    assert (out / "tokenizer.json").read_bytes() == (hub.folder / "tokenizer.json").read_bytes()
