"""How each tool spells a matrix on disk. The tensors say which spelling it is, and the config settles the rest."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from moe_cluster.checkpoint.matrices import Grid, Packed, StoredMatrix
from moe_cluster.checkpoint.scheme import READABLE, Scheme
from moe_cluster.checkpoint.tensors import Tensor, Tensors
from moe_cluster.errors import CheckpointError, ConfigError
from moe_cluster.formats import MX_BLOCK, MXFP4, NV_BLOCK, NVFP4, WeightFormat

_FLOATS: dict[str, Any] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_BYTES: dict[str, Any] = {"F8_E4M3": "fp8", "I8": "int8"}
_EXPONENTS = ("U8", "F8_E8M0")


@dataclass(frozen=True)
class Wanted:
    """A matrix that the config calls for."""

    name: str  # as its float weights would be called
    shape: tuple[int, int]  # outputs, inputs
    bias: bool = False
    stack: tuple[int, ...] = ()  # (experts,), if the tensor holds them all
    transposed: bool = False

    def stored(self, rows: int, columns: int) -> tuple[int, ...]:
        return (*self.stack, columns, rows) if self.transposed else (*self.stack, rows, columns)


def beside(name: str, part: str) -> str:
    """`x.weight` has `x.bias` beside it, and a stack `x` has `x_bias`."""
    return name.removesuffix("weight") + part if name.endswith(".weight") else f"{name}_{part}"


def values_name(tensors: Tensors, name: str) -> str | None:
    """The tensor that holds the values of the matrix `name`, in whichever spelling."""
    return next((n for n in (f"{name}_blocks", f"{name}_packed", beside(name, "qweight"), name) if n in tensors), None)


@dataclass(frozen=True)
class Claims:
    """Hands out tensors, and remembers which: those that nobody asked for are then refused."""

    tensors: Tensors
    taken: set[str] = field(default_factory=set)

    def take(self, name: str) -> Tensor:
        self.taken.add(name)
        return self.tensors[name]

    def first(self, names: Iterable[str]) -> Tensor | None:
        return next((self.take(name) for name in names if name in self.tensors), None)

    def grid(self, tensor: Tensor, wanted: Wanted, dtypes: Iterable[str]) -> Grid:
        """`tensor`, which must have the shape of `wanted`."""
        self.require_dtype(tensor, dtypes)
        if tensor.shape != wanted.stored(*wanted.shape):
            raise self.wrong_shape(tensor, str(list(wanted.stored(*wanted.shape))))
        return Grid(tensor, *wanted.shape, wanted.transposed)

    def vector(self, tensor: Tensor, size: int, stack: tuple[int, ...] = ()) -> Grid:
        self.require_dtype(tensor, _FLOATS)
        if tensor.shape not in ((*stack, size), (*stack, 1, size)):
            raise self.wrong_shape(tensor, str([*stack, size]))
        return Grid(tensor, size, 1)

    def require_dtype(self, tensor: Tensor, dtypes: Iterable[str]) -> None:
        if tensor.dtype not in dtypes:
            raise self.tensors.error(tensor, f"is {tensor.dtype}, and must be {' or '.join(dtypes)}; {READABLE}")

    def wrong_shape(self, tensor: Tensor, expected: str) -> CheckpointError:
        remedy = "use the config.json that came with these weights, or give this layer's sizes in its per_layer_config"
        return self.tensors.error(
            tensor, f"has shape {list(tensor.shape)}, but the config implies {expected}; {remedy}"
        )


def find_matrix(claims: Claims, wanted: Wanted, scheme: Scheme) -> StoredMatrix:
    tensor = claims.take(values_name(claims.tensors, wanted.name) or wanted.name)
    if scheme.method == "bitsandbytes" and tensor.dtype not in _FLOATS:
        raise claims.tensors.error(tensor, f"is quantised by bitsandbytes, which moe-cluster does not read; {READABLE}")
    halved = tensor.shape == (*wanted.stack, wanted.shape[0], wanted.shape[1] // 2)
    if tensor.name.endswith("qweight"):
        spelling = _gptq_or_awq
    elif tensor.dtype == "I32" and tensor.name.endswith("_packed"):
        spelling = _pack_quantized
    elif tensor.dtype == "U8" or (tensor.dtype == "I8" and halved and not wanted.transposed):
        spelling = _fp4
    else:
        spelling = _bytes if tensor.dtype in _BYTES else _floats
    try:
        matrix = spelling(claims, tensor, wanted, scheme)
    except ConfigError as error:
        raise claims.tensors.error(tensor, f"cannot be held: {error}; {READABLE}") from None
    if wanted.bias:
        return replace(
            matrix, bias=claims.vector(claims.take(beside(wanted.name, "bias")), wanted.shape[0], wanted.stack)
        )
    return matrix


def _floats(claims: Claims, tensor: Tensor, wanted: Wanted, scheme: Scheme) -> StoredMatrix:
    if tensor.dtype not in _FLOATS:
        raise claims.tensors.error(tensor, f"is {tensor.dtype}, which moe-cluster does not read; {READABLE}")
    return StoredMatrix(WeightFormat(_FLOATS[tensor.dtype]), wanted.shape, claims.grid(tensor, wanted, _FLOATS))


def _bytes(claims: Claims, tensor: Tensor, wanted: Wanted, scheme: Scheme) -> StoredMatrix:
    """FP8 or int8, with a scale for each tensor, output, group or block: floats, or MXFP8's exponents."""
    values, scales = claims.grid(tensor, wanted, _BYTES), _take_scales(claims, tensor, wanted)
    claims.require_dtype(scales, (*_FLOATS, *_EXPONENTS))
    grid, (rows_per_scale, block) = _scale_grid(claims, scales, wanted, scheme)
    matrix = StoredMatrix(WeightFormat(_BYTES[tensor.dtype], block), wanted.shape, values, grid, rows_per_scale)
    if tensor.dtype != "I8":
        return replace(matrix, scales_divide=scheme.scales_divide)
    if scheme.format and scheme.format.element == "int4" and scales.dtype in _FLOATS:  # as llm-compressor's W4A8
        matrix = replace(matrix, format=_integers(4, block, scales, False), is_unpacked=True)
    if zero_points := _take_zero_points(claims, tensor, wanted, scheme):
        claims.require_dtype(zero_points, ["I8"])
        if zero_points.shape != scales.shape:
            raise claims.wrong_shape(zero_points, str(list(scales.shape)))
        format = replace(matrix.format, zero_point=True)
        matrix = replace(matrix, format=format, zero_points=replace(grid, tensor=zero_points))
    return _with_groups(claims, matrix, f"{wanted.name}_g_idx", scheme)


def _fp4(claims: Claims, tensor: Tensor, wanted: Wanted, scheme: Scheme) -> StoredMatrix:
    """MXFP4 if the scales are exponents, and NVFP4 if they are FP8."""
    name, stack, (outputs, inputs) = wanted.name, wanted.stack, wanted.shape
    scales = _take_scales(claims, tensor, wanted)
    claims.require_dtype(scales, (*_EXPONENTS, "F8_E4M3"))
    format = NVFP4 if scales.dtype == "F8_E4M3" else MXFP4
    wanted = replace(wanted, transposed=wanted.transposed and format == NVFP4)  # ModelOpt alone keeps them transposed
    # ModelOpt's NVFP4 for FP8 activations has a scale for every two blocks.
    wider = replace(wanted, shape=(outputs, inputs // (2 * NV_BLOCK)))
    is_wider = format == NVFP4 and inputs % (2 * NV_BLOCK) == 0 and scales.shape == wider.stored(*wider.shape)
    usual = replace(wanted, shape=(outputs, format.blocks(inputs)))
    grid = claims.grid(scales, wider if is_wider else usual, [scales.dtype])
    if tensor.name.endswith("_blocks"):  # as gpt-oss ships
        if tensor.shape != (shape := (*stack, outputs, grid.columns, MX_BLOCK // 2)):
            raise claims.wrong_shape(tensor, str(list(shape)))
        values = Grid(tensor, outputs, grid.columns * MX_BLOCK // 2)
    else:
        values = claims.grid(tensor, replace(wanted, shape=(outputs, math.ceil(inputs / 2))), [tensor.dtype])
    if format == MXFP4:
        return StoredMatrix(format, wanted.shape, values, grid)
    factor = claims.first([f"{name}_scale_2", f"{name}_weight_scale_2", f"{name}_global_scale"])
    if factor is None:
        remedy = "download the checkpoint again, or export it with its scales"
        raise claims.tensors.error(tensor, f"is NVFP4 but has no second scale (_scale_2 or _global_scale); {remedy}")
    claims.require_dtype(factor, _FLOATS)
    if factor.shape not in _single(stack):
        raise claims.wrong_shape(factor, "one number for each matrix")
    divides = factor.name.endswith("_global_scale")
    matrix = StoredMatrix(format, wanted.shape, values, grid, factor=Grid(factor, 1, 1), factor_divides=divides)
    return replace(matrix, blocks_per_scale=2 if is_wider else 1)


def _pack_quantized(claims: Claims, tensor: Tensor, wanted: Wanted, scheme: Scheme) -> StoredMatrix:
    """compressed-tensors' integers: values are packed along the inputs, and zero points along the outputs."""
    wanted, (outputs, inputs) = replace(wanted, transposed=False), wanted.shape
    bits = 8 if tensor.shape[-1:] == (math.ceil(inputs / 4),) else 4
    words = claims.grid(tensor, replace(wanted, shape=(outputs, math.ceil(inputs * bits / 32))), ["I32"])
    scales = _take_scales(claims, tensor, wanted)
    claims.require_dtype(scales, _FLOATS)
    grid, (rows_per_scale, block) = _scale_grid(claims, scales, wanted, scheme)
    zero_points: Grid | Packed | None = None
    if found := _take_zero_points(claims, tensor, wanted, scheme):
        if found.dtype == "I8":  # Scales for a whole tensor, and early releases, leave them unpacked.
            if found.shape != scales.shape:
                raise claims.wrong_shape(found, str(list(scales.shape)))
            zero_points = replace(grid, tensor=found)
        else:
            packed = replace(wanted, shape=(math.ceil(grid.rows * bits / 32), grid.columns))
            zero_points = Packed(claims.grid(found, packed, ["I32"]), bits, "outputs")
    format = _integers(bits, block, scales, zero_points is not None)
    matrix = StoredMatrix(format, wanted.shape, Packed(words, bits, "inputs"), grid, rows_per_scale, zero_points)
    return _with_groups(claims, matrix, f"{wanted.name}_g_idx", scheme)


def _gptq_or_awq(claims: Claims, tensor: Tensor, wanted: Wanted, scheme: Scheme) -> StoredMatrix:
    """Both store `[in, out]`. GPTQ packs its values along the inputs, and AWQ along the outputs, in its own order."""
    if scheme.method not in ("gptq", "gptq_v2", "awq"):
        remedy = "their layouts cannot be told apart without it, so restore the config's quantization_config"
        raise claims.tensors.error(
            tensor, f"is GPTQ or AWQ, but the config says {scheme.method or 'neither'}; {remedy}"
        )
    wanted, (outputs, inputs), awq = replace(wanted, transposed=True), wanted.shape, scheme.method == "awq"
    bits = 8 if not awq and tensor.shape[-2:-1] == (math.ceil(inputs / 4),) else 4
    shape = (math.ceil(outputs / 8), inputs) if awq else (outputs, math.ceil(inputs * bits / 32))
    words = claims.grid(tensor, replace(wanted, shape=shape), ["I32"])
    scales = claims.take(beside(wanted.name, "scales"))
    claims.require_dtype(scales, _FLOATS)
    grid, (_, block) = _scale_grid(claims, scales, wanted, scheme)
    claims.grid(scales, replace(wanted, shape=(outputs, grid.columns)), _FLOATS)
    packed = replace(wanted, shape=(math.ceil(outputs * bits / 32), grid.columns))
    is_symmetric = scheme.format is not None and not scheme.format.zero_point
    name, zero_points = beside(wanted.name, "qzeros"), None
    # Marlin never reads a symmetric matrix's zero points, so writers store any constant, an empty tensor, or none.
    stored = claims.first([name]) if is_symmetric else claims.take(name)
    if stored and (math.prod(stored.shape) > 1 or not is_symmetric):
        less_one = scheme.method == "gptq" and not is_symmetric
        zero_points = Packed(claims.grid(stored, packed, ["I32"]), bits, "outputs", awq, less_one)
    bias = None if wanted.bias else claims.first([beside(wanted.name, "bias")])
    matrix = StoredMatrix(
        _integers(bits, block, scales, not is_symmetric),
        wanted.shape,
        Packed(words, bits, "outputs" if awq else "inputs", awq),
        grid,
        zero_points=zero_points,
        zero_bias=claims.vector(bias, outputs, wanted.stack) if bias else None,
    )
    return _with_groups(claims, matrix, beside(wanted.name, "g_idx"), scheme)


def _integers(bits: int, block: int | None, scales: Tensor, zero_point: bool) -> WeightFormat:
    if bits == 8:
        return WeightFormat("int8", block, zero_point=zero_point)
    return WeightFormat("int4", block, _FLOATS[scales.dtype], zero_point)


def _with_groups(claims: Claims, matrix: StoredMatrix, name: str, scheme: Scheme) -> StoredMatrix:
    reordered = bool(scheme.format and scheme.format.reordered and matrix.format.block)
    if name not in claims.tensors and not reordered:
        return matrix
    tensor, inputs = claims.take(name), matrix.shape[1]
    claims.require_dtype(tensor, ["I32", "I64"])
    if tensor.shape not in ((inputs,), (*matrix.values.tensor.shape[:-2], inputs)):
        raise claims.wrong_shape(tensor, str([inputs]))
    return replace(matrix, groups=Grid(tensor, 1, inputs)).reordered(reordered)


def _take_scales(claims: Claims, values: Tensor, wanted: Wanted) -> Tensor:
    names = [wanted.name + suffix for suffix in ("_scale_inv", "_scale", "_scales", "_weight_scale")]
    if scales := claims.first([*names, beside(wanted.name, "scale")]):
        return scales
    remedy = "download the checkpoint again, or export it with its scales"
    raise claims.tensors.error(values, f"is {values.dtype} but has no scale (_scale_inv, _scale or _scales); {remedy}")


def _take_zero_points(claims: Claims, values: Tensor, wanted: Wanted, scheme: Scheme) -> Tensor | None:
    found = claims.first([f"{wanted.name}_zero_point"])
    if found is None and scheme.format and scheme.format.zero_point:
        remedy = "export it with its zero points, or correct `symmetric` in its quantization_config"
        raise claims.tensors.error(values, f"has no _zero_point, but the config says it is asymmetric; {remedy}")
    return found


def _single(stack: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The shapes of one number for each matrix, or for a whole stack."""
    return [(), (1,), stack, (*stack, 1), (*stack, 1, 1)]


def _scale_grid(claims: Claims, scales: Tensor, wanted: Wanted, scheme: Scheme) -> tuple[Grid, tuple[int, int | None]]:
    """Also the outputs and inputs under one scale."""
    stack, (outputs, inputs) = wanted.stack, wanted.shape

    def shapes(block: tuple[int, int]) -> list[tuple[int, ...]]:
        shape = wanted.stored(math.ceil(outputs / block[0]), math.ceil(inputs / block[1]))
        return [shape, (*shape[:-1], 1, shape[-1], 1)]  # the second is ModelOpt's

    options: list[tuple[list[tuple[int, ...]], tuple[int, int | None]]] = [
        (shapes(scheme.block), scheme.block),
        ([wanted.stored(outputs, 1), (*stack, outputs, 1), (*stack, outputs)], (1, None)),
        (_single(stack), (outputs, None)),
    ]
    # The config's block does not fit. A power of two that divides the matrix is the only one that gives its grid.
    rows, columns = scales.shape[-2:][:: -1 if wanted.transposed else 1] if len(scales.shape) > 1 else (0, 0)
    if rows and columns and outputs % rows == 0 and inputs % columns == 0:
        block = outputs // rows, inputs // columns
        options += [(shapes(block), block)] if all(size.bit_count() == 1 for size in block) else []
    for fitting, (height, width) in options:
        if scales.shape in fitting:
            grid = Grid(scales, math.ceil(outputs / height), math.ceil(inputs / (width or inputs)), wanted.transposed)
            return grid, (height, width)
    raise claims.wrong_shape(scales, f"{list(shapes(scheme.block)[0])}, or one scale per output or per tensor")
