"""From the tensors in which each library stores a quantised layer to the arrays of a format.

Codes are only moved, never dequantised. A new layout is a row of `_LAYOUTS`.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gemmery._checkpoints.schemes import Encoding
from gemmery._quantized.matrix import Quantized
from gemmery._quantized.parts import Parts, Shape, scales_shape
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.formats import ALL, FORMATS, WIDE_FLOATS, Format

Held = dict[str, Tensor]  # a layer's tensors by the last part of their names; a layout takes out those that it reads

SCALES = ("weight_scale", "weight_scale_inv", "scale")
MARKS = (*SCALES, "weight_packed", "qweight", "blocks", "data")  # one of these shows that a layer is quantised
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # of eight neighbours' nibbles in their word


def matrix_of(held: Held, storage: str, encoding: Encoding, shape: Shape, own: DType) -> Quantized:
    """For a layer whose weight is [..., N, K], in a model of the type `own`."""
    if (format := encoding.holder(own)) is None or (format.element.per_byte > 1 and shape[-1] % 2):
        raise GemmeryError(f"there is no format for {shape} weights in {encoding}; use another checkpoint")
    stored = replace(format, block=encoding.block)
    data, scales, zeros, tensor_scale = _LAYOUTS[storage.partition("-")[0]](held, stored, shape, storage)

    def spread(what: str, grid: Tensor) -> Tensor:
        grid, wanted = _fitted(what, grid, scales_shape(stored, shape)), scales_shape(format, shape)
        for axis, large, small in zip((-2, -1), stored.block, format.block, strict=True):
            if large != small:
                copies = large // small or wanted[axis]
                grid = grid.repeat_interleave(copies, axis).narrow(axis, 0, wanted[axis]).contiguous()
        return grid

    if zeros is not None and not format.zeros:
        if (zeros != format.zero).any():
            raise GemmeryError("it is stated to be symmetric, but has zero points; mend the configuration")
        zeros = None
    if format.zeros and zeros is None:
        raise GemmeryError("it is stated to have zero points, but has none; mend the configuration")
    name = format.name
    if format.element.is_fp8 and data.is_floating_point() and format.scales in WIDE_FLOATS:
        name = f"{DType.parse(data.dtype)}/{format.block}"  # a configuration may say only "fp8"
    return Quantized(
        name,
        _fitted("codes", data, (*shape[:-1], shape[-1] // format.element.per_byte)),
        spread("scales", _typed(scales, format)),
        None if zeros is None else spread("zero points", zeros),
        None if tensor_scale is None else _fitted("tensor scale", tensor_scale.float(), (*shape[:-2], 1, 1)),
    )


def own_encoding(held: Held, shape: Shape) -> Encoding:
    """Of a layer that gemmery saved, from its arrays. Formats that these cannot tell apart give the same values."""
    parts = [held.get(name) for name in Parts._fields]
    for name in FORMATS:
        with suppress(GemmeryError):
            if (matrix := Quantized(name, *parts)).shape == shape:
                return Encoding.of(matrix._format)
    raise GemmeryError(f"its arrays are those of no format for {shape} weights; check that its files belong together")


def _fitted(what: str, tensor: Tensor, shape: Shape) -> Tensor:
    """Libraries differ in the axes of one element that they keep."""
    if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
        raise GemmeryError(f"its {what} are {tuple(tensor.shape)}, and the configuration implies {shape}; mend that")
    return tensor.reshape(shape).contiguous()


def _typed(scales: Tensor, format: Format) -> Tensor:
    """In the type for which a catalog is built from the configuration, unless that would round them."""
    if format.scales == DType.E8M0:
        return scales.view(torch.uint8) if scales.element_size() == 1 else scales
    if format.scales not in WIDE_FLOATS:
        return scales
    exact = (scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales).float()
    usual = exact.to(getattr(torch, format.scales.numpy.name))
    return usual if usual.float().equal(exact) else scales if scales.element_size() > 1 else exact


def _take(held: Held, *names: str) -> Tensor:
    for name in names:
        if name in held:
            return held.pop(name)
    raise GemmeryError(f"it has no {names[0]}, which its quantisation needs; check the files and the configuration")


def _codes(words: Tensor, bits: int, count: int, shuffled: bool = False) -> Tensor:
    """So many from the last axis of 32-bit words, lowest bits first, as u8."""
    if words.dtype is not torch.int32:
        raise GemmeryError(f"its packed codes are {words.dtype}, not int32; check the configuration")
    codes = words.contiguous().view(-1).view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1)
    if shuffled:
        codes = codes.view(-1, 8)[:, _AWQ_PLACES]
    codes = codes.reshape(*words.shape[:-1], -1)
    if not 0 <= codes.shape[-1] - count < 32 // bits:
        raise GemmeryError(f"it packs {codes.shape[-1]} codes where the configuration implies {count}; mend that")
    return codes[..., :count]


def _as_stored(codes: Tensor, format: Format) -> Tensor:
    """From unsigned codes, one to a byte."""
    return codes[..., 0::2] | codes[..., 1::2] << 4 if format.element.bits == 4 else _as_zeros(codes, format)


def _as_zeros(codes: Tensor, format: Format) -> Tensor:
    return codes if format.element.bits == 4 else (codes ^ 0x80).view(torch.int8)


def _unsigned(signed: Tensor, format: Format) -> Tensor:
    return (signed.to(torch.int16) + (1 << format.element.bits - 1)).to(torch.uint8)


def _usual(held: Held, format: Format, shape: Shape, storage: str) -> Parts:
    """compressed-tensors, ModelOpt, and transformers' own methods."""
    data = held.pop("blocks").flatten(-2) if "blocks" in held else _take(held, "weight", "weight_packed")
    scales, zeros, bits = _take(held, *SCALES, "scales"), held.pop("weight_zero_point", None), format.element.bits
    held.pop("weight_shape", None)
    if data.is_floating_point() and data.element_size() > 1:
        raise GemmeryError("it has scales, but its weights are not compressed; save the model compressed")
    if format.element.is_integer:
        codes = _codes(data, bits, shape[-1]) if data.dtype is torch.int32 else _unsigned(data, format)
        if zeros is not None:
            packed = zeros.dtype is torch.int32 and data.dtype is torch.int32 and format.block.rows != ALL
            zeros = _as_zeros(_codes(zeros.mT, bits, shape[-2]).mT if packed else _unsigned(zeros, format), format)
        return Parts(_as_stored(codes, format), scales, zeros)
    if bits == 4 or not data.is_floating_point():
        data = data.view(torch.uint8 if bits == 4 else getattr(torch, format.element.numpy.name))
    whole = None
    if format.tensor_scaled:  # compressed-tensors divides by its own, and ModelOpt multiplies
        whole = 1 / held.pop("weight_global_scale").float() if "weight_global_scale" in held else None
        whole = _take(held, "weight_scale_2") if whole is None else whole
    return Parts(data, scales, None if zeros is None else zeros.float(), whole)


def _awq(held: Held, format: Format, shape: Shape, storage: str) -> Parts:
    codes, zeros = (_codes(_take(held, name), 4, shape[-2], shuffled=True).mT for name in ("qweight", "qzeros"))
    return Parts(_as_stored(codes, format), _take(held, "scales").mT, zeros)


def _gptq(held: Held, format: Format, shape: Shape, storage: str, offset: int) -> Parts:
    """Its first layout stores each zero point less one."""
    bits, groups = format.element.bits, held.pop("g_idx", None)
    if groups is not None:
        in_order = torch.arange(shape[-1], device=groups.device) // (format.block.depth or shape[-1])
        if not groups.long().equal(in_order):
            raise GemmeryError("its g_idx has an activation order (desc_act); use a checkpoint without one")
    codes = _codes(_take(held, "qweight").mT, bits, shape[-1])
    zeros = (_codes(_take(held, "qzeros"), bits, shape[-2]).mT + offset) & (1 << bits) - 1
    return Parts(_as_stored(codes, format), _take(held, "scales").mT, _as_zeros(zeros, format))


def _quark(held: Held, format: Format, shape: Shape, storage: str) -> Parts:
    """Integers in groups are stored transposed. Signed nibbles are in two's complement."""
    if not format.element.is_integer:
        return _usual(held, format, shape, storage)
    grouped = format.block.depth != ALL

    def codes(stored: Tensor, count: int) -> Tensor:
        if format.element.bits == 8:
            found = _unsigned(stored, format)
        else:
            found = _codes(stored, 4, count, "-ordered" not in storage) ^ (0 if "-unsigned" in storage else 8)
        return found.mT if grouped else found

    data, scales = codes(_take(held, "weight"), shape[-2 if grouped else -1]), _take(held, "weight_scale")
    zeros = _as_zeros(codes(held.pop("weight_zero_point"), shape[-2]), format) if "weight_zero_point" in held else None
    return Parts(_as_stored(data, format), scales.mT if grouped else scales, zeros)


def _own(held: Held, format: Format, shape: Shape, storage: str) -> Parts:
    held.pop("weight", None)
    return Parts(_take(held, "data"), _take(held, "scales"), held.pop("zeros", None), held.pop("tensor_scale", None))


_LAYOUTS: dict[str, Callable[[Held, Format, Shape, str], Parts]] = {
    "usual": _usual,
    "awq": _awq,
    "gptq": partial(_gptq, offset=1),
    "gptq_v2": partial(_gptq, offset=0),
    "quark": _quark,
    "gemmery": _own,
}
