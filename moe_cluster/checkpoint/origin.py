"""Samples a whole checkpoint, whichever of its layers are served, so that its other holders can be recognised."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from moe_cluster.calls import SAMPLED_ITEMS, Origin, TensorSample
from moe_cluster.checkpoint.adapter import IN_A_LAYER, OTHER_TOWERS, is_routed
from moe_cluster.checkpoint.tensors import DTYPES, Tensors
from moe_cluster.errors import CheckpointError

_ROUTED_LAYERS = 8  # from the first to the last, in which some routed experts are sampled too
_ROUTED_TENSORS = 12  # in each of those
_READERS = 32


def sample_name(name: str) -> str | None:
    """Without what a checkpoint or an engine puts before it. None if the tensor is not the text model's."""
    found = IN_A_LAYER.search(name)
    if OTHER_TOWERS.search(name[: found.start()] if found else name):
        return None
    return f"{found[1]}.{found[2]}" if found else ".".join(name.split(".")[-2:])


def sampled_items(count: int) -> slice:
    """Of a tensor's. Its first row may be a padding token's, which no training changes."""
    start = max(0, count - SAMPLED_ITEMS) // 2
    return slice(start, start + SAMPLED_ITEMS)


def sample_tensors(tensors: Tensors, moe_layers: Sequence[int]) -> list[TensorSample]:
    """A service needs only the files of its own layers, so those that cannot be read are left out."""
    named = [(name, short_name) for name in sorted(tensors.files) if (short_name := sample_name(name))]
    uses = Counter(short_name for _, short_name in named)
    wanted = [one for one in named if uses[one[1]] == 1 and not is_routed(one[0])]
    for place in sorted({round(place) for place in np.linspace(0, len(moe_layers) - 1, _ROUTED_LAYERS)}):
        routed = [one for one in named if one[1].startswith(f"{moe_layers[place]}.") and is_routed(one[0])]
        wanted += routed[:: 1 + len(routed) // _ROUTED_TENSORS]

    def can_read(file: str) -> bool:
        try:
            tensors.read_headers([file])
        except CheckpointError:
            return False
        return True

    def sample(name: str, short_name: str) -> TensorSample | None:
        tensor = tensors[name]
        if tensor.dtype not in DTYPES or not tensor.size:
            return None
        count = math.prod(tensor.shape)
        values = tensors.read(tensor, (1, 1, count), (0, slice(1), sampled_items(count)))
        return TensorSample(short_name, tensor.dtype, tensor.shape, values.tobytes())

    with ThreadPoolExecutor(_READERS) as pool:
        files = list({tensors.files[name] for name, _ in wanted})
        readable = {file for file, can in zip(files, pool.map(can_read, files), strict=True) if can}
        samples = pool.map(lambda names: sample(*names), [one for one in wanted if tensors.files[one[0]] in readable])
        return [one for one in samples if one]


def sample_router(layer: int, weight: np.ndarray) -> TensorSample:
    """Of `weight[experts, hidden]`. It has one name here, whatever a checkpoint or an engine calls it."""
    return TensorSample(
        f"{layer}.router", "F32", weight.shape, weight.flat[sampled_items(weight.size)].astype("<f4").tobytes()
    )


def fingerprint(origin: Origin) -> str:
    """Empty for random weights."""
    stored = [sample.data for sample in origin.samples if not sample.name.endswith(".router")]
    return hashlib.sha256(b"".join(stored) + origin.adapter_digest.encode()).hexdigest()[:16] if stored else ""
