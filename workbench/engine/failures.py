"""The errors that a request gets when the engine fails it."""

import traceback
from contextlib import suppress

import torch

from workbench.errors import EngineError
from workbench.models.loading.loader import lacks_bfloat16


def step_failed(error: Exception) -> EngineError:
    """For a request whose step raised `error` although it ran alone."""
    if isinstance(error, EngineError):
        return error
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        message = (
            "Out of memory, even with this request running alone. Lower max_pixels, the number of frames "
            "or max_num_batched_tokens."
        )
    else:
        message = f"The request failed in the engine: {type(error).__name__}: {error}"
    explained = EngineError(message)
    explained.__cause__ = error
    return explained


def not_finite_after_edit() -> EngineError:
    return EngineError("The logits are not finite after an edit: make the edit smaller.")


def not_finite(dtype: torch.dtype, device: torch.device) -> EngineError:
    if dtype != torch.float16:
        return EngineError("The logits are not finite: the weights may be damaged, so download them again.")
    wider = "'float32'" if lacks_bfloat16(device) else "'bfloat16' or 'float32'"
    return EngineError(f"The logits are not finite: float16 overflowed. Load with dtype={wider}.")


def without_locals(error: BaseException) -> BaseException:
    """A notebook keeps its last error. The frames above the hook's own would keep the weights."""
    assert error.__traceback__ is not None
    for frame, _ in list(traceback.walk_stack(error.__traceback__.tb_frame)):
        with suppress(RuntimeError):  # still running
            frame.clear()
    return error
