"""The sorted table of LevelDB, which TensorFlow uses for a checkpoint's index, and for all of a V1 checkpoint.

A file is a run of blocks and a footer. The footer points to an index block, whose values point to the data blocks.
"""

import io
from bisect import bisect_left
from collections.abc import Iterator
from typing import BinaryIO

import google_crc32c

from tensorferry.errors import FormatError
from tensorferry.formats.wire import mask_crc, read_varint, read_varints

TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_SIZE = 48
_PLAIN, _SNAPPY = 0, 1
# TensorFlow writes every 16th key in full, so sharing prefixes cannot shrink a block's keys further than that.
_BEST_KEY_COMPRESSION = 256


class Table:
    """Reads a block only when it is needed, and verifies its checksum."""

    def __init__(self, stream: BinaryIO) -> None:
        size = stream.seek(0, io.SEEK_END)
        stream.seek(max(size - _FOOTER_SIZE, 0))
        footer = stream.read()
        if size < _FOOTER_SIZE or not footer.endswith(TABLE_MAGIC):
            raise FormatError("it lacks the footer that ends an index, so it is cut short or of another kind")
        (meta_offset, meta_size, index_offset, index_size), _ = read_varints(footer, 4)
        _read_block(stream, meta_offset, meta_size)
        self._limits: list[bytes] = []  # No key of a block is above its limit.
        self._blocks: list[tuple[int, int]] = []
        for limit, handle in _block_entries(_read_block(stream, index_offset, index_size)):
            (offset, length), _ = read_varints(handle, 2)
            if self._blocks and offset < sum(self._blocks[-1]):
                raise FormatError(f"the block at byte {offset:,} overlaps the one before")
            self._limits.append(limit)
            self._blocks.append((offset, length))

    def items(self, stream: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
        for block in self._blocks:
            yield from _block_entries(_read_block(stream, *block))

    def get(self, stream: BinaryIO, key: bytes) -> bytes | None:
        position = bisect_left(self._limits, key)
        if position == len(self._blocks):
            return None
        entries = _block_entries(_read_block(stream, *self._blocks[position]))
        return next((value for found, value in entries if found == key), None)


def read_table(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each key and value, in order."""
    stream = io.BytesIO(data)
    return Table(stream).items(stream)


def _read_block(stream: BinaryIO, offset: int, size: int) -> bytes:
    """A block is followed by a byte that names its compression, and by a checksum of both."""
    if offset + size + 5 > stream.seek(0, io.SEEK_END):
        raise FormatError(f"the block at byte {offset:,} runs past the end of the file")
    stream.seek(offset)
    block, compression, checksum = stream.read(size), stream.read(1), stream.read(4)
    if mask_crc(google_crc32c.extend(google_crc32c.value(block), compression)) != int.from_bytes(checksum, "little"):
        raise FormatError(f"the block at byte {offset:,} fails its checksum")
    if compression[0] == _PLAIN:
        return block
    if compression[0] == _SNAPPY:
        return _decompress_snappy(block)
    raise FormatError(f"the block at byte {offset:,} has the unknown compression {compression[0]}")


def _block_entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each key is stored as what it adds to a prefix of the key before. A list of offsets for seeking ends a block."""
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    if end < 0:
        raise FormatError("a block is too short for its list of offsets")
    key, position, room = b"", 0, _BEST_KEY_COMPRESSION * len(block)
    while position < end:
        (shared, added, value_size), key_start = read_varints(block, 3, position)
        value_start = key_start + added
        position = value_start + value_size
        room -= shared
        if shared > len(key) or position > end or room < 0:
            raise FormatError("an entry does not fit its block")
        key = key[:shared] + block[key_start:value_start]
        yield key, block[value_start:position]


def _decompress_snappy(data: bytes) -> bytes:
    """Raw Snappy: literal runs, and copies of earlier output. Too little of it is met to warrant a native library."""
    size, position = read_varint(data, 0)
    output = bytearray()
    while position < len(data):
        kind, argument = data[position] & 3, data[position] >> 2
        width = (max(argument - 59, 0), 1, 2, 4)[kind]
        operand = int.from_bytes(data[position + 1 : position + 1 + width], "little")
        position += 1 + width
        if kind == 0:
            length = (operand if width else argument) + 1
            output += data[position : position + length]
            position += length
            continue
        length, distance = ((argument & 7) + 4, argument >> 3 << 8 | operand) if kind == 1 else (argument + 1, operand)
        if not 0 < distance <= len(output):
            raise FormatError("a compressed block refers to bytes before its start")
        start = len(output) - distance
        output += (output[start : start + length] * (length // distance + 1))[:length]
    if len(output) != size:
        raise FormatError(f"a compressed block holds {len(output):,} bytes instead of {size:,}")
    return bytes(output)
