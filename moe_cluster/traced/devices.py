"""Runs a function of rows on each device of the caller's mesh, whatever kind of axes that has."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Axes = tuple[str, ...]
# It is given the mesh, the axes along which devices hold the same rows, the rows, and what is the same everywhere.
OnDevice = Callable[[AbstractMesh, Axes, list[jax.Array], Any], jax.Array]


def on_devices(function: OnDevice, arrays: Sequence[jax.Array], everywhere: Any = None) -> jax.Array:
    """`arrays` share their leading dimensions. The result has the first one's shape and sharding."""
    x, mesh = arrays[0], jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = next((own for array in arrays if not (own := jax.typeof(array).sharding.mesh).empty), mesh)
    manual = tuple(mesh.manual_axes)
    # With `check_vma=False` JAX does not say which devices hold the same rows.
    is_checked = bool(manual and varying_axes(lax.axis_index(manual[0])))
    copies = tuple(axis for axis in manual if is_checked and axis not in varying_axes(*arrays))
    free = tuple(axis for axis in mesh.axis_names if axis not in manual)
    if not free:
        return function(mesh, copies, list(arrays), everywhere)

    spec, unused = _split_rows(x, mesh, free)
    stated = jax.typeof(x).sharding.spec
    if mesh.explicit_axes:
        arrays = jax.sharding.reshard(list(arrays), NamedSharding(mesh, PartitionSpec(*stated[:-1])))

    def on_device(*given: Any) -> jax.Array:
        inner = jax.sharding.get_abstract_mesh()  # Under `vmap` it lacks an Explicit axis that splits the batch.
        return function(inner, tuple(axis for axis in copies + unused if axis in inner.manual_axes), *given)

    y = jax.shard_map(
        on_device,
        mesh=mesh,
        axis_names=set(free) if manual else set(),  # An empty set stands for all.
        in_specs=(spec, PartitionSpec()),
        out_specs=spec,
        check_vma=is_checked,
    )(list(arrays), everywhere)
    return jax.sharding.reshard(y, NamedSharding(mesh, stated)) if mesh.explicit_axes else y


def varying_axes(*arrays: jax.Array) -> set[str]:
    """The manual axes along which JAX knows that one of them may differ."""
    return {axis for array in arrays for axis in jax.typeof(array).manual_axis_type.varying}


def varying_along(axes: set[str], array: jax.Array) -> jax.Array:
    """JAX takes the result of a callback, or of a native kernel, to be the same on all devices."""
    missing = tuple(sorted(axes - varying_axes(array)))
    return lax.pcast(array, missing, to="varying") if missing else array


def _split_rows(x: jax.Array, mesh: AbstractMesh, free: Axes) -> tuple[PartitionSpec, Axes]:
    """How `x` is split, and the axes along which it is not. Auto axes do not say, so they split the first dimension."""
    stated = jax.typeof(x).sharding.spec[:-1]
    axes = [[] if one is None else [one] if isinstance(one, str) else list(one) for one in stated]
    for axis in mesh.auto_axes if axes else ():
        if len(x) % math.prod(mesh.shape[one] for one in (*axes[0], axis)):
            break
        axes[0].append(axis)
    used = set(itertools.chain(*axes))
    return PartitionSpec(*(tuple(own) or None for own in axes)), tuple(axis for axis in free if axis not in used)
