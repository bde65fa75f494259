"""Says in words where two models' layers differ."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass

from moe_cluster.formats import WeightFormat
from moe_cluster.spec import LayerSpec


def first_difference(old: Mapping[int, LayerSpec], new: Mapping[int, LayerSpec]) -> str | None:
    if sorted(old) != sorted(new):
        return f"it has layers {sorted(new)}, not {sorted(old)}"
    found = (f"in layer {layer}, {text}" for layer in old for text in _differences("", old[layer], new[layer]))
    return next(found, None)


def _differences(path: str, old: object, new: object) -> Iterator[str]:
    if isinstance(old, WeightFormat) and isinstance(new, WeightFormat) and not (old.quantised or new.quantised):
        return  # An adapter widens them.
    if is_dataclass(old) and type(old) is type(new) and not isinstance(old, WeightFormat):
        for field in fields(old):
            yield from _differences(f"{path}.{field.name}", getattr(old, field.name), getattr(new, field.name))
    elif old != new:
        yield f"{path[1:]} is {new}, not {old}"
