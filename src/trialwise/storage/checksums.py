"""The checksum at the end of a fit's file. It detects accidental damage, not tampering."""

import io
import zlib
from typing import BinaryIO

_TRAILER_PREFIX = b"\ntrialwise crc32 "
_TRAILER_SIZE = len(_TRAILER_PREFIX) + 8
_BLOCK_SIZE = 2**20


def make_trailer(contents: bytes | memoryview) -> bytes:
    """Return the bytes that follow `contents` in a checksummed file. HDF5 ignores data after its end."""
    return _TRAILER_PREFIX + b"%08x" % zlib.crc32(contents)


def read_trailer(file: BinaryIO) -> bytes:
    """Return the trailer at the end of `file`, or no bytes if there is none."""
    file.seek(max(file.seek(0, io.SEEK_END) - _TRAILER_SIZE, 0))
    trailer = file.read()
    return trailer if trailer.startswith(_TRAILER_PREFIX) else b""


def verify_trailer(file: BinaryIO) -> bool:
    """Return whether `file` ends in a trailer. Raise `ValueError` if it does and the checksum differs."""
    if not (trailer := read_trailer(file)):
        return False
    size = file.tell() - len(trailer)
    checksum = 0
    file.seek(0)
    for start in range(0, size, _BLOCK_SIZE):
        checksum = zlib.crc32(file.read(min(_BLOCK_SIZE, size - start)), checksum)
    if trailer != _TRAILER_PREFIX + b"%08x" % checksum:
        raise ValueError("The checksum does not match the contents.")
    return True
