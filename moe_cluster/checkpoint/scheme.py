"""What a checkpoint's quantisation settings say of one module, and the parts of each method's reader."""

import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moe_cluster.formats import ScaleType, WeightFormat

READABLE = "use a checkpoint of the model in one of the formats in docs/models.md"

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Scheme:
    """What the settings say of one module. For real weights it is a hint, and the tensors decide."""

    format: WeightFormat | None = None  # None: not quantised
    block: tuple[int, int] = (128, 128)  # outputs and inputs under one scale
    activations: str | None = None  # what the checkpoint would quantise them to
    method: str = ""
    scales_divide: bool = False  # No tensor tells this: such scales have the name of those that multiply.


class Unread(Exception):
    """Names what moe-cluster does not read."""


@dataclass(frozen=True)
class Declared:
    """What a method's reader is given."""

    settings: Settings
    dtype: ScaleType = "bfloat16"  # of the model, and so of compressed-tensors' scales
    unknown: dict[str, object] = field(default_factory=dict)  # the keys that readers have met and do not know

    def note_unknown(self, settings: Settings, known: str) -> None:
        self.unknown.update(
            {key: settings[key] for key in settings.keys() - known.split() if settings[key] is not None}
        )


def require(settings: Settings, key: str, *allowed: object) -> None:
    """An absent key passes."""
    if settings.get(key) is not None and settings[key] not in allowed:
        raise Unread(f"{settings.get('quant_method', 'one')} with {key} {settings[key]}")


@functools.lru_cache(maxsize=8)
def _globs(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """A pattern stands for a module, everything in it, or the end of its name."""
    return re.compile("|".join(fnmatch.translate(form) for p in patterns for form in (p, f"{p}.*", f"*.{p}")) or "$^")


def listed(modules: Sequence[str], settings: Settings, *keys: str) -> bool:
    pattern = _globs(tuple(name for key in keys for name in settings.get(key, ())))
    return any(map(pattern.match, modules))


def blocked(element: Any, size: Iterable[int] | None, activations: str | None) -> Scheme:
    if size is None:
        return Scheme(WeightFormat(element), activations=activations)
    outputs, inputs = map(int, size)
    if outputs < 1:
        raise ValueError(size)
    return Scheme(WeightFormat(element, inputs), (outputs, inputs), activations)


def integers(bits: int, group_size: int | None, scale: ScaleType, **options: Any) -> Scheme:
    block = None if group_size in (None, -1) else group_size
    format = WeightFormat("int4", block, scale, **options) if bits == 4 else WeightFormat("int8", block, **options)
    return Scheme(format, (1, block)) if block else Scheme(format)
