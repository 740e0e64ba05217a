"""Values that share a word: four-bit numbers, and the 64-bit words that carry a scale and an offset."""

import torch

from npusim.target.errors import require

_FLOAT19_MASK = -(1 << 13)  # the matrix unit keeps a scale's sign, its exponent and ten bits of its mantissa
_OFFSET_SHIFT = 37
_SIGNED_RESULT = 1 << 46
PACKED_SCALES = (torch.int64, torch.uint64)


def pack_nibbles(codes: torch.Tensor, storage: torch.dtype = torch.uint8) -> torch.Tensor:
    """Join the low four bits of neighbours along the last dimension, the first one lowest."""
    count = 2 * storage.itemsize
    if codes.dim() == 0 or codes.shape[-1] % count:
        require(False, f"four-bit results need an input whose width is divisible by {count}, not {list(codes.shape)}")
    nibbles = codes.to(torch.uint8) & 15
    packed = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return packed.flatten().view(storage).view(*codes.shape[:-1], codes.shape[-1] // count)


def unpack_nibbles(packed: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """The four-bit codes, 0 to 15 as uint8, of a tensor of any dtype that is packed along `dim`."""
    rows = packed.movedim(dim, -1)
    count = 2 * packed.dtype.itemsize
    octets = rows.reshape(-1, 1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    nibbles = torch.stack((octets & 15, octets >> 4), -1)
    return nibbles.view(*rows.shape[:-1], rows.shape[-1] * count).movedim(-1, dim)


def packed_dim(matrix: torch.Tensor) -> int:
    """Values are packed along memory, so a transposed view of a packed matrix is packed along -2."""
    transposed = matrix.dim() >= 2 and matrix.stride(-2) == 1 and matrix.stride(-1) == matrix.shape[-2]
    return -2 if transposed and not (matrix.shape[-1] == 1 and matrix.shape[-2] == 1) else -1


def pack_int4(values: torch.Tensor, storage: torch.dtype = torch.int32) -> torch.Tensor:
    """Integers from -8 to 7, eight to an int32 (or two to an int8) along the last dimension."""
    return pack_nibbles(values.to(torch.int8), storage)


def unpack_int4(packed: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """The inverse of `pack_int4`, as int8. Pass `packed_dim(packed)` for a weight that may be a transposed view."""
    return (unpack_nibbles(packed, dim).to(torch.int8) ^ 8) - 8


def truncate_scale(scale: torch.Tensor, nearest: bool = False) -> torch.Tensor:
    """A float32 scale cut, or rounded, to the 19 bits that the matrix unit keeps."""
    bits = scale.view(torch.int32)
    if nearest:
        bits = bits + 0xFFF + (bits >> 13 & 1)
    return (bits & _FLOAT19_MASK).view(torch.float32)


def pack_scale(scale: torch.Tensor, offset: torch.Tensor | None = None, nearest: bool = False) -> torch.Tensor:
    """The int64 word that holds a 19-bit scale and a 9-bit integer offset."""
    word = truncate_scale(scale, nearest).view(torch.int32).long() & 0xFFFFFFFF | _SIGNED_RESULT
    if offset is None:
        return word
    return word | (offset.round().clamp(-256, 255).long() & 0x1FF) << _OFFSET_SHIFT


def unpack_scale(scale: torch.Tensor) -> torch.Tensor:
    """A scale as float32: the low half of an int64 or uint64 word, or else the tensor's own values."""
    if scale.dtype in PACKED_SCALES:
        return scale.view(torch.int64).to(torch.int32).view(torch.float32)
    return scale.float()


def unpack_offset(word: torch.Tensor) -> torch.Tensor:
    """The offset in an int64 or uint64 scale word, as float32."""
    return (((word.view(torch.int64) >> _OFFSET_SHIFT & 0x1FF) ^ 0x100) - 0x100).float()
