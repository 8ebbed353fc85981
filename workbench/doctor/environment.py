"""The hardware and the packages."""

import platform
import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch

import workbench

_PACKAGES = (
    *("torch", "torchvision", "transformers", "triton", "flash-attn", "numba", "numpy"),
    *("pillow", "pillow-heif", "av", "decord", "gradio", "jupyterlab", "ipywidgets", "fastapi", "ray"),
    "pytest",
)


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    parts = [
        f"{named[1] if named else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})",
        f"{torch.get_num_threads()} threads",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
    ]
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        parts.append(f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)")
    return ", ".join(parts) + "."


def software() -> dict[str, str]:
    found = {
        "vlm-workbench": workbench.__version__,
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch's CUDA": torch.version.cuda or "none",
    }
    for package in _PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "not installed"
    driver = Path("/proc/driver/nvidia/version")
    if driver.exists() and (number := re.search(r"\s(\d+\.\d+(\.\d+)?)\s", driver.read_text())):
        found["NVIDIA driver"] = number[1]
    return found


def describe() -> str:
    return "\n".join(f"{name:<16}{value}" for name, value in {"hardware": hardware(), **software()}.items())
