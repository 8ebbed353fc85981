"""Sweeps, datasets and saved runs. Reading a saved run imports neither torch nor a model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from workbench.sweep.cell import Cell
from workbench.sweep.results import Sweep, load_run

if TYPE_CHECKING:
    from workbench.sweep.driver import run_sweep

__all__ = ["Cell", "Sweep", "load_run", "run_sweep"]


def __getattr__(name: str) -> Any:
    if name != "run_sweep":
        raise AttributeError(f"module 'workbench.sweep' has no attribute {name!r}")
    from workbench.sweep.driver import run_sweep

    return run_sweep
