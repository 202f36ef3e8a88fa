"""Compiles the CUDA source at run time, with the NVRTC that JAX's CUDA wheels bring."""

import contextlib
import ctypes
import importlib.util
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

OLDEST_ARCHITECTURE = 70  # the first with __match_any_sync


def find(newest: int = 13) -> ctypes.CDLL | None:
    """NVRTC of CUDA `newest` or older, from NVIDIA's wheels or else from the system."""
    wheels = importlib.util.find_spec("nvidia")
    folders = [Path(folder) for folder in (wheels and wheels.submodule_search_locations) or ()]
    names = [f"libnvrtc.so.{major}" for major in range(newest, 11, -1)]
    for path in [
        *(path for name in names for folder in folders for path in folder.glob(f"*/lib/{name}")),
        *names,
    ]:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(path))
    return None


def build(nvrtc: ctypes.CDLL, source: Path, defines: Sequence[str], architecture: int) -> bytes:
    """Machine code for a GPU (90 is compute capability 9.0), or PTX if it is newer than this NVRTC."""
    target = max((known for known in _architectures(nvrtc) if known <= architecture), default=0)
    if target < OLDEST_ARCHITECTURE:
        raise ValueError(
            f'This GPU (sm_{architecture}) is too old for the CUDA kernels or for NVRTC. Use backend="jax".'
        )
    kind, form = ("sm", "CUBIN") if target == architecture else ("compute", "PTX")
    # Without fused multiply-adds, the kernels round as their twins do.
    flags = [
        f"--gpu-architecture={kind}_{target}",
        "--std=c++17",
        "--fmad=false",
        f"-I{source.parent}",
        *defines,
    ]
    program = c_void_p()
    _call(
        nvrtc,
        "CreateProgram",
        byref(program),
        source.read_bytes(),
        source.name.encode(),
        0,
        None,
        None,
    )
    try:
        if nvrtc.nvrtcCompileProgram(
            program, len(flags), (c_char_p * len(flags))(*map(str.encode, flags))
        ):
            log = _fetch(nvrtc, program, "ProgramLog").rstrip(b"\0").decode()
            raise RuntimeError(
                f'NVRTC could not compile {source.name}; backend="jax" does without it.\n{log}'
            )
        return _fetch(nvrtc, program, form)
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _architectures(nvrtc: ctypes.CDLL) -> list[int]:
    count = c_int()
    _call(nvrtc, "GetNumSupportedArchs", byref(count))
    known = (c_int * count.value)()
    _call(nvrtc, "GetSupportedArchs", known)
    return list(known)


def _fetch(nvrtc: ctypes.CDLL, program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    _call(nvrtc, f"Get{what}Size", program, byref(size))
    contents = ctypes.create_string_buffer(size.value)
    _call(nvrtc, f"Get{what}", program, contents)
    return contents.raw


def _call(nvrtc: ctypes.CDLL, function: str, *arguments: object) -> None:
    if error := getattr(nvrtc, f"nvrtc{function}")(*arguments):
        raise RuntimeError(f"nvrtc{function} failed with error {error}.")
