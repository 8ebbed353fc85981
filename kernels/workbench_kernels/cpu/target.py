"""The processor that Numba compiles for, and how a kernel is compiled and cached for it."""

import hashlib
import platform
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core.codegen import get_host_cpu_features
from numba.core.errors import NumbaError

_override = numba.config.CPU_FEATURES
_FEATURES = (get_host_cpu_features() if _override is None else _override).split(",")

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4  # float32 values in a register
REGISTERS = 16 if IS_X86 and LANES < 16 else 32
HAS_AVX2 = "+avx2" in _FEATURES
# x86's products of bytes and of 16-bit integers, and VNNI's, at the width of our vectors.
HAS_PAIR_PRODUCTS = "+avx512bw" in _FEATURES if LANES == 16 else HAS_AVX2
HAS_VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in _FEATURES
CONVERTS_FLOAT16 = not IS_X86 or "+f16c" in _FEATURES

_HERE = Path(__file__).parent
# The package above holds constants that are compiled in.
_SOURCES = b"".join(path.read_bytes() for path in sorted([*_HERE.rglob("*.py"), *_HERE.parent.glob("*.py")]))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:12]

# All that decides which machine code runs.
BUILD = (
    platform.system(), platform.machine(), llvmlite.binding.get_host_cpu_name(), numba.config.CPU_NAME,
    _FEATURES, platform.python_version(), numba.__version__, llvmlite.__version__, _DIGEST,
)  # fmt: skip


def cache_folder() -> Path:
    """Where Numba keeps the compiled kernels. Raises RuntimeError if it can write nowhere."""
    return Path(numba.njit(cache=True)(cache_folder).stats.cache_path)


def compile_function(function: Callable[..., Any], signature: Any) -> Any:
    """`function` as a C function, from the disk cache if it is there."""
    # Numba notices edits to the function's own file only, but the code also depends on its neighbours.
    function.__qualname__ = f"{function.__name__}_{_DIGEST}"
    try:
        return _compile_cached(function, signature)
    except (OSError, RuntimeError) as error:
        compiled = numba.cfunc(signature, error_model="numpy")(function)
        warnings.warn(
            f"A CPU kernel could not be cached, so every start compiles it again ({error}). "
            "Set NUMBA_CACHE_DIR to a writable folder.",
            stacklevel=2,
        )
        return compiled


def _compile_cached(function: Callable[..., Any], signature: Any) -> Any:
    build = numba.cfunc(signature, cache=True, error_model="numpy")
    try:
        return build(function)
    except NumbaError:
        raise
    except Exception:  # Unpickling a damaged file can raise anything.
        folder = Path(numba.njit(cache=True)(function).stats.cache_path)
        module = Path(function.__code__.co_filename).stem
        for path in folder.glob(f"{module}.{function.__qualname__}-*.nb[ic]"):
            path.unlink(missing_ok=True)
        return build(function)
