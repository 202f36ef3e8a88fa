"""A model file's bytes: a JSON header and named arrays, with checksums. See docs/model-file.md."""

import contextlib
import functools
import hashlib
import json
import math
import os
import stat
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

VERSION = 2  # the newest; a file has the oldest that can hold its contents
_MAGIC = b"JAXBOOST"
# The magic, the version, the sizes of the header and the arrays, and the SHA-256 of those two.
_PREAMBLE = struct.Struct("<8sIQQ32s")
# The preamble's own CRC-32 comes next. It tells an altered size from a file that is cut short.
_BODY_START = _PREAMBLE.size + 4
_DTYPES = {
    name: np.dtype(name).newbyteorder("<")
    for name in ("bool", "int32", "uint32", "int64", "float32", "float64")
}


def pack(header: dict[str, Any], arrays: dict[str, np.ndarray], version: int = 1) -> bytes:
    table = []
    for name, array in arrays.items():
        if array.dtype.name not in _DTYPES:
            raise TypeError(
                f"A model file holds arrays of {', '.join(_DTYPES)}. "
                f"Convert {name} ({array.dtype})."
            )
        table.append({"name": name, "dtype": array.dtype.name, "shape": array.shape})
    text = json.dumps(header | {"arrays": table}, allow_nan=False).encode()
    data = b"".join(array.astype(_DTYPES[array.dtype.name]).tobytes() for array in arrays.values())
    return seal(text, data, version)


def seal(text: bytes, data: bytes, version: int = 1) -> bytes:
    preamble = _PREAMBLE.pack(
        _MAGIC, version, len(text), len(data), hashlib.sha256(text + data).digest()
    )
    return preamble + _crc(preamble) + text + data


def unseal(content: bytes) -> tuple[bytes, bytes]:
    """The header's text and the arrays' data, or a ValueError that says what is wrong."""
    if not _MAGIC.startswith(content[: len(_MAGIC)]):
        raise ValueError("it is not a jaxboost model file, or its first bytes were altered")
    if len(content) < _BODY_START:
        raise ValueError(f"it is cut short, at {len(content)} bytes. Copy or save it again")
    if content[_PREAMBLE.size : _BODY_START] != _crc(content[: _PREAMBLE.size]):
        raise ValueError("it was altered: its preamble fails its checksum. Copy or save it again")
    _, version, text_size, data_size, digest = _PREAMBLE.unpack_from(content)
    if version > VERSION:
        raise ValueError(
            f"it is of a newer format, version {version}, and this jaxboost reads up to "
            f"{VERSION}. Upgrade"
        )
    size = _BODY_START + text_size + data_size
    if len(content) < size:
        raise ValueError(
            f"it is cut short, at {len(content):,} of {size:,} bytes. Copy or save it again"
        )
    body = content[_BODY_START:]
    if version < 1 or len(content) > size or hashlib.sha256(body).digest() != digest:
        raise ValueError("it was altered: its contents fail their checksum. Copy or save it again")
    return body[:text_size], body[text_size:]


def unpack(text: bytes, data: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays, which take no more memory than the file does."""
    header, arrays, start = json.loads(text), {}, 0
    for entry in header.pop("arrays"):
        name, dtype, shape = entry["name"], _DTYPES[entry["dtype"]], entry["shape"]
        if len(shape) > 32 or not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError(f"the shape of {name} is not a list of lengths")
        end = start + math.prod(shape) * dtype.itemsize
        # Flags are read as bytes and converted, since the kernels assume that a bool is 0 or 1.
        stored = np.frombuffer(data[start:end], np.uint8 if dtype.kind == "b" else dtype)
        arrays[name], start = stored.reshape(shape).astype(dtype.name), end
    if start != len(data):
        raise ValueError("its arrays do not fill it")
    return header, arrays


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Whatever happens, the path holds either what it did before or all of the content.

    As with an ordinary write, a file that exists keeps its mode and owner, a symbolic link is
    followed, and a pipe or a device is written to.
    """
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(content)
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as error:
        if error.errno is None:
            raise
        # The temporary file's name would mean nothing to the user.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _replace(target: Path, content: bytes) -> None:
    old = target.stat() if target.exists() else None
    draft = target.with_name(f".jaxboost-{os.urandom(16).hex()}.tmp")
    # The draft of an existing file is private until it has that file's permissions.
    opener = functools.partial(os.open, mode=0o600 if old else 0o666)
    try:
        with open(draft, "xb", opener=opener) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if old:
            _copy_permissions(old, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    if os.name == "posix":
        # Only root may give a file away, and others only to a group that they are in.
        with contextlib.suppress(OSError):
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    path.chmod(stat.S_IMODE(old.st_mode))


def _crc(preamble: bytes) -> bytes:
    return zlib.crc32(preamble).to_bytes(4, "little")
