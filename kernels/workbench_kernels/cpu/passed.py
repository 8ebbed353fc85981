"""Remember, beside the compiled kernels, that they passed the self-check."""

import hashlib
import warnings

import torch

from workbench_kernels.cpu import target


class PassedCheck:
    """An empty file, named for all that the check depends on. It has no contents that could be damaged."""

    def __init__(self, *settings: object) -> None:
        key = repr((target.BUILD, torch.__version__, settings)).encode()
        self._name = f"passed-{hashlib.sha256(key).hexdigest()[:16]}"

    def is_recorded(self) -> bool:
        try:
            return (target.cache_folder() / self._name).exists()
        except (OSError, RuntimeError):
            return False

    def record(self) -> None:
        try:
            (target.cache_folder() / self._name).touch()
        except (OSError, RuntimeError) as error:
            warnings.warn(
                f"The CPU kernels' self-check could not be recorded, so every load repeats it ({error}). "
                "Set NUMBA_CACHE_DIR to a writable folder.",
                stacklevel=3,
            )
