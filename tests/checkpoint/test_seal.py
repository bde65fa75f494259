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
from moe_cluster.checkpoint import open_model
from moe_cluster.checkpoint.tensors import Tensors
from moe_cluster.spec import Choices
from tests.checkpoints import edit_tensors

FILE = "model.safetensors"
CHANGED = r"model\.safetensors: it has changed since the model was opened"
TUNED = "model.layers.2.mlp.experts.5.up_proj.weight"


@pytest.fixture(params=["opened", "read before"])
def opened(request):
    """A model's first reading is held to its files' stamps, and every later one to its hashes."""

    def open_it(name):
        model = open_model(name)
        return model if request.param == "opened" else as_read(model)

    return open_it


def as_read(model):
    return model.as_read({2: model.read_hashes(2)}, Choices())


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
def test_a_changed_file_is_refused_by_name(single, opened, change, scheme):
    model = opened(f"{scheme}{single}")
    reader, host = model.reader(2), sent(model)
    change(single)
    for later in (reader.read_all, host.reader(2).read_all):
        with pytest.raises(CheckpointError, match=CHANGED):
            later()


def test_a_link_that_is_moved_leaves_the_model_with_its_folder(single, opened, tmp_path):
    tune(newer := shutil.copytree(single, tmp_path / "newer"))
    (link := tmp_path / "LATEST").symlink_to(single)
    model = opened(link)
    link.unlink()
    link.symlink_to(newer)
    np.testing.assert_array_equal(read(sent(model)), read(open_model(single)))
    assert (model.name, model.origin.source) == (str(link), str(single))


def test_a_removed_file_is_refused_by_name(single):
    model = open_model(single)
    (single / FILE).unlink()
    with pytest.raises(CheckpointError, match=r"model\.safetensors: No such file"):
        read(model)


def test_a_change_in_the_middle_of_a_read(single, monkeypatch):
    model, stock, changes = open_model(single), Tensors.read, [tune]

    def read_then_change(*arguments):
        values = stock(*arguments)
        if changes:
            changes.pop()(single)
        return values

    monkeypatch.setattr(Tensors, "read", read_then_change)
    with pytest.raises(CheckpointError, match=CHANGED):
        read(model)


def test_the_same_bytes_are_accepted_where_that_can_be_told(single):
    model = open_model(single)
    expected, version = read(model), as_read(model)
    os.chmod(single / FILE, 0o600)
    os.replace(shutil.copy2(single / FILE, single / "copy"), single / FILE)
    np.testing.assert_array_equal(read(sent(model)), expected)

    os.utime(single / FILE, (1, 1))
    with pytest.raises(CheckpointError, match="it has been written to"):
        read(model)
    np.testing.assert_array_equal(read(version), expected)


def test_another_machine_may_have_its_own_copy_but_not_another_model(single, monkeypatch):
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


def test_a_store_that_tells_of_no_change_is_sampled_again(single, monkeypatch):
    memory, url = fsspec.filesystem("memory"), f"memory://{single}"
    stock = type(memory).info
    monkeypatch.setattr(type(memory), "info", lambda *arguments: stock(*arguments) | {"created": None})
    memory.put(f"{single}/", url, recursive=True)
    model = open_model(url)
    np.testing.assert_array_equal(read(model), read(open_model(single)))
    tune(single)
    memory.put_file(str(single / FILE), f"{url}/{FILE}")
    with pytest.raises(CheckpointError, match=CHANGED):
        read(model)
    memory.rm(url, recursive=True)


def test_a_host_counts_only_its_own_reads(single):
    model = open_model(single)
    model.layer_infos()
    assert model.bytes_read > 0
    assert sent(model).bytes_read == 0
