"""Whether two holders have the same model: two services of a pool, or a service and an engine."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from moe_cluster.arrays import FLOATS
from moe_cluster.calls import Description, TensorSample

_SHAPES = "hidden", "num_experts", "width", "routing", "activation", "gates_on", "shared_width"
_FLOATS = {"F32": FLOATS["float32"], "F16": FLOATS["float16"], "BF16": FLOATS["bfloat16"]}
_ROUTER = re.compile(r"\d+\.(router|(\w+\.)?(router|gate)(\.\w+)?\.weight)")


class StoredExperts(NamedTuple):
    """The parts of a `checkpoint_digest`. Each is empty where there is none."""

    formats: str = ""
    digest: str = ""
    adapter: str = ""

    @classmethod
    def of(cls, checkpoint_digest: str) -> "StoredExperts":
        return cls(*checkpoint_digest.split(":")[:3])

    def is_quantised_unlike(self, other: "StoredExperts") -> bool:
        """A quantiser may change other tensors too, so only the routers of two such checkpoints can be compared."""
        both = {self.formats, other.formats} - {""}
        return len(both) == 2 and not both <= FLOATS.keys()


class Verdict(NamedTuple):
    compared: int  # tensors
    different: list[str]  # by name


def compare_samples(ours: Iterable[TensorSample], theirs: Iterable[TensorSample], routers_only: bool) -> Verdict:
    """Those that both have, by one name and in one shape. A copy in another float type counts as the same."""
    by_name = {sample.name: sample for sample in theirs if not routers_only or _ROUTER.fullmatch(sample.name)}
    pairs = [(one, by_name[one.name]) for one in ours if one.name in by_name]
    comparable = [
        (a, b) for a, b in pairs if a.shape == b.shape and (a.dtype == b.dtype or {a.dtype, b.dtype} <= _FLOATS.keys())
    ]
    return Verdict(len(comparable), [a.name for a, b in comparable if not _same_values(a, b)])


def services_differ(one: Description, other: Description) -> str:
    """How, or else an empty string."""
    return next(_differences(one, other), "")


def can_tell(one: Description, other: Description) -> bool:
    """Whether the two have anything in common to compare."""
    if {info.layer for info in one.layers} & {info.layer for info in other.layers}:
        return True
    return _is_random(one) or compare_samples(one.origin.samples, other.origin.samples, False).compared > 0


def _differences(one: Description, other: Description) -> Iterator[str]:
    def differing(what: str, ours: object, theirs: object) -> list[str]:
        return [f"{what} is {ours or 'none'} at one and {theirs or 'none'} at the other"] if ours != theirs else []

    yield from differing("the model_type", one.model_type, other.model_type)
    yield from differing("the hidden size", one.layers[0].hidden, other.layers[0].hidden)
    if _is_random(one) != _is_random(other):
        yield "one has random weights"
    yield from differing("the adapter's digest", one.origin.adapter_digest, other.origin.adapter_digest)
    has_digests = bool(one.model_digest and other.model_digest)  # An earlier release's are of a sample.
    by_number = {info.layer: info for info in other.layers}
    for ours in one.layers:
        if (theirs := by_number.get(ours.layer)) is None:
            continue
        names = [*_SHAPES, "router_fingerprint", *["activation_settings"] * has_digests]
        if StoredExperts.of(ours.checkpoint_digest).formats == StoredExperts.of(theirs.checkpoint_digest).formats:
            names.append("checkpoint_digest")
            # One checkpoint may be served rounded in two ways.
            is_rounded_alike = (ours.dtype, ours.weight_format) == (theirs.dtype, theirs.weight_format)
            names += ["weights_digest"] if is_rounded_alike and has_digests else []
        for name in names:
            yield from differing(f"layer {ours.layer}'s {name}", getattr(ours, name), getattr(theirs, name))
    first, second = (StoredExperts.of(description.layers[0].checkpoint_digest) for description in (one, other))
    verdict = compare_samples(one.origin.samples, other.origin.samples, first.is_quantised_unlike(second))
    yield from (f"their checkpoints differ in the tensor {name}" for name in verdict.different)


def _is_random(description: Description) -> bool:
    return not description.layers[0].checkpoint_digest


def _same_values(one: TensorSample, other: TensorSample) -> bool:
    if one.dtype not in _FLOATS:
        return one.data == other.data
    a, b = (np.frombuffer(sample.data, _FLOATS[sample.dtype]).astype(np.float32) for sample in (one, other))
    with np.errstate(over="ignore"):
        a_roundings, b_roundings = ([x.astype(to).astype(np.float32) for to in _FLOATS.values()] for x in (a, b))
    if any((a == rounded).all() for rounded in b_roundings) or any((b == rounded).all() for rounded in a_roundings):
        return True
    # They may be a float16 and a bfloat16 copy of one float32 checkpoint.
    a_fits, b_fits = ([(x == rounded).all() for rounded in own[1:]] for x, own in ((a, a_roundings), (b, b_roundings)))
    return any(a_fits) and a_fits == [not fits for fits in b_fits] and np.allclose(a, b, rtol=2**-7, atol=2**-24)
