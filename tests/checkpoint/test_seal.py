"""What a model reads later is what was there when it was opened, or an error that names the file."""

import os
import pickle
import shutil
import socket

import fsspec
import numpy as np
import pytest

from benchmarks.stores import MockStore
from moe_cluster import CheckpointError
from moe_cluster.checkpoint import ModelOptions, open_model, seal
from moe_cluster.checkpoint.tensors import Tensors
from tests.checkpoints import edit_tensors

FILE = "model.safetensors"
CHANGED = r"model\.safetensors: it has changed since the model was opened"
TUNED = "model.layers.2.mlp.experts.5.up_proj.weight"


@pytest.fixture(params=["hashed whole", "large"])
def large(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(seal, "HASHED_BYTES", 0)
    return request.param == "large"


def sent(model):
    return pickle.loads(pickle.dumps(model))


def read(model):
    return model.reader(2).expert(5, slice(0, 32)).up.values


def tune(folder):
    edit_tensors(folder, lambda name, tensor: {name: tensor + 1} if name == TUNED else None)


def replace_file(folder):
    tune(other := shutil.copytree(folder, folder.with_name("other")))
    os.replace(other / FILE, folder / FILE)


def rewrite_one_byte(folder):
    with open(folder / FILE, "r+b") as file:
        file.seek(open_model(folder).finder.tensors[TUNED].start + 1)
        file.write(b"\x55")


def rewrite_and_set_the_time_back(folder):
    before = (folder / FILE).stat()
    tune(folder)
    os.utime(folder / FILE, ns=(before.st_atime_ns, before.st_mtime_ns))


def move_the_tensors(folder):
    edit_tensors(folder, lambda name, tensor: {} if "embed" in name else None)


def truncate(folder):
    os.truncate(folder / FILE, 20000)


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize(
    "change", [replace_file, rewrite_one_byte, rewrite_and_set_the_time_back, move_the_tensors, truncate]
)
def test_a_changed_file_is_refused_by_name(single, large, change, scheme):
    model = open_model(f"{scheme}{single}")
    reader, host = model.reader(2), sent(model)
    change(single)
    for later in (reader.router, lambda: read(host), host.layer_infos):
        with pytest.raises(CheckpointError, match=CHANGED):
            later()


def test_a_removed_file_is_refused_by_name(single):
    model = open_model(single)
    (single / FILE).unlink()
    with pytest.raises(CheckpointError, match=r"model\.safetensors: No such file"):
        read(model)


def test_a_change_in_the_middle_of_a_read(single, large, monkeypatch):
    model, stock, changes = open_model(single), Tensors.read, [tune]

    def read_then_change(*arguments):
        values = stock(*arguments)
        if changes:
            changes.pop()(single)
        return values

    monkeypatch.setattr(Tensors, "read", read_then_change)
    with pytest.raises(CheckpointError, match=CHANGED):
        read(model)


def test_a_file_that_is_changed_and_put_back_during_a_read_is_read_again(single, monkeypatch):
    model, stock, original = open_model(single), Tensors.read, (single / FILE).read_bytes()
    expected, steps = read(model), [lambda: (single / FILE).write_bytes(original), lambda: tune(single)]

    def read_between_changes(*arguments):
        values = stock(*arguments)
        if steps:
            steps.pop()()
        return values

    monkeypatch.setattr(Tensors, "read", read_between_changes)
    np.testing.assert_array_equal(read(model), expected)


def test_the_same_bytes_are_accepted_where_that_can_be_told(single, large):
    model = open_model(single)
    expected = read(model)
    os.chmod(single / FILE, 0o600)
    os.replace(shutil.copy2(single / FILE, single / "copy"), single / FILE)
    np.testing.assert_array_equal(read(sent(model)), expected)

    os.utime(single / FILE, (1, 1))
    if large:
        with pytest.raises(CheckpointError, match="too large to have been hashed whole"):
            read(model)
    else:
        np.testing.assert_array_equal(read(model), expected)


def test_another_machine_may_have_its_own_copy_but_not_another_model(single, large, monkeypatch):
    model = open_model(single)
    expected = read(model)
    monkeypatch.setattr(socket, "gethostname", lambda: "another machine")
    os.replace(shutil.copy(single / FILE, single / "copy"), single / FILE)
    np.testing.assert_array_equal(read(sent(model)), expected)
    tune(single)
    with pytest.raises(CheckpointError, match=CHANGED):
        read(sent(model))


def test_a_url_is_held_to_its_etag(single):
    with MockStore(single) as store:
        model = open_model(store.url)
        expected = read(model)
        os.utime(single / FILE, (1, 1))
        np.testing.assert_array_equal(read(sent(model)), expected)
        rewrite_one_byte(single)
        with pytest.raises(CheckpointError, match=CHANGED):
            read(sent(model))


def test_a_store_that_tells_of_no_change_is_sampled_again(single, large, monkeypatch):
    memory, url = fsspec.filesystem("memory"), f"memory://{single}"
    stock = type(memory).info
    monkeypatch.setattr(type(memory), "info", lambda *arguments: stock(*arguments) | {"created": None})
    memory.put(f"{single}/", url, recursive=True)
    model = open_model(url)
    np.testing.assert_array_equal(read(model), read(open_model(single)))
    assert model.same_source(open_model(url), 2) != large
    tune(single)
    memory.put_file(str(single / FILE), f"{url}/{FILE}")
    with pytest.raises(CheckpointError, match=CHANGED):
        read(model)
    memory.rm(url, recursive=True)


def test_only_layers_in_unchanged_files_have_the_same_source(sharded, large, tmp_path):
    old = open_model(sharded)
    assert old.same_source(open_model(sharded), 2)
    assert old.same_source(open_model(shutil.copytree(sharded, tmp_path / "copy")), 2) != large
    assert not old.same_source(open_model(sharded, ModelOptions(quantize="int8")), 2)
    dummy = open_model(sharded, ModelOptions(load_format="dummy"))
    assert dummy.same_source(sent(dummy), 2) and not dummy.same_source(old, 2)

    tensor = old.finder.tensors[TUNED]
    with open(sharded / tensor.file, "r+b") as file:
        file.seek(tensor.start)
        file.write(b"\x55")
    new = open_model(sharded)
    assert [old.same_source(new, layer) for layer in (0, 2)] == [True, False]


def test_a_host_counts_only_its_own_reads(single, large):
    model = open_model(single)
    model.layer_infos()
    assert model.bytes_read > 0
    assert sent(model).bytes_read == 0
