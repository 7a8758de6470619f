"""The wire formats of the built-in codecs. The Triton, C and reference kernels all write the same bytes.

A flat tensor is cut into rows, and the last is filled up with zeros. Each row becomes a record of a fixed size
that stands by itself, so any run of records can go to any rank. Numbers are little-endian.

bf16     2,048 values.
int8     2,048 codes, then a bf16 step for each block of 256. A value is its code times its block's step.
int4     The same with blocks of 128. Byte i holds code i in its low half and code 1,024 + i in its high half.
sparse   Up to `keep` of 4,096 values, in order, as Elias-Fano codes. First a byte for each: its sign, over the low
         seven bits of its index. Then `keep` + 32 bits, lowest first: for each segment of 128 indices, a 0 for each
         of its values and then a 1. Last, the bf16 size that all of them have.

Steps and sizes are bf16 so that their products with codes are exact, and every device decodes the same bits. One that
is NaN marks values that were not finite.
"""

#: Ranks compare it before they exchange any record.
VERSION = 1

ROW = 2048
BLOCKS = {8: 256, 4: 128}

CHUNK = 4096
SEGMENTS = 32
MOST_KEPT = 1024

# As the bits of a bf16.
NAN = 0x7FC0
#: From 2**127 on a value counts as infinite, since rounding could make it so.
TOO_LARGE = 0x7F00
#: The smallest normal number, whose inverse is still finite.
SMALLEST_STEP = 0x0080


def dense_bytes(bits: int) -> int:
    """The size of a record of bf16, int8 or int4."""
    return ROW * bits // 8 + (2 * ROW // BLOCKS[bits] if bits in BLOCKS else 0)


def marker_bytes(keep: int) -> int:
    """The size of the bit field that assigns a sparse record's values to segments."""
    return -(-(keep + SEGMENTS) // 8)


def sparse_bytes(keep: int) -> int:
    """The size of a sparse record with room for `keep` values."""
    return keep + marker_bytes(keep) + 2
