"""Compiles the CUDA source at run time, through NVIDIA's bindings of NVRTC."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

OLDEST_ARCHITECTURE = 70  # the first on which a warp's lanes may wait for each other in a branch


def major_version() -> int:
    return _call(nvrtc.nvrtcVersion)[0]


def build(source: Path, defines: Sequence[str], architecture: int) -> bytes:
    """Machine code for a GPU (90 is compute capability 9.0), or PTX if NVRTC is older than it."""
    (supported,) = _call(nvrtc.nvrtcGetSupportedArchs)
    target = max((known for known in supported if known <= architecture), default=0)
    if target < OLDEST_ARCHITECTURE:
        raise ValueError(
            f"This GPU (sm_{architecture}) is too old for the CUDA kernels or for NVRTC. "
            'Use backend="jax".'
        )
    kind = "sm" if target == architecture else "compute"
    flags = [
        f"--gpu-architecture={kind}_{target}",
        "--std=c++17",
        "--device-as-default-execution-space",  # which generic lambdas need
        "--fmad=false",  # fused multiply-adds would round unlike the reference
        f"-I{source.parent}",
        *defines,
    ]
    text, name = source.read_bytes(), source.name.encode()
    (program,) = _call(nvrtc.nvrtcCreateProgram, text, name, 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise RuntimeError(
                f'NVRTC could not compile {source.name}; backend="jax" does without it.\n'
                + log.rstrip(b"\0").decode()
            )
        if kind == "sm":
            return _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(program: object, get_size: Callable[..., tuple], get: Callable[..., tuple]) -> bytes:
    contents = bytearray(_call(get_size, program)[0])
    _call(get, program, contents)
    return bytes(contents)


def _call(function: Callable[..., tuple], *arguments: object) -> list[Any]:
    """The results that follow the function's status."""
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}.")
    return results
