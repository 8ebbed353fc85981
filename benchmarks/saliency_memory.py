"""The host memory that a gradient map adds to that of the answer. Linux with glibc only.

The model has the shapes of Qwen2-VL-2B and random bfloat16 weights, and the picture has 256 tokens. Run it
from the repository root: python -m benchmarks.saliency_memory
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.attention_memory import megabytes, start_measuring
from tests.support.cases import texture
from workbench import LLM
from workbench.bench import shapes
from workbench.inspect.gradients.saliency import METHODS

NAME = "qwen2-vl-2b"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="keep only this many, in the decoder and in the tower")
    if layers := parser.parse_args().layers:
        width, mlp_width, _, *rest = shapes.SHAPES[NAME]
        shapes.SHAPES[NAME] = (width, mlp_width, layers, *rest)  # type: ignore[assignment]
        shapes.TOWER["depth"] = layers
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(shapes.write_checkpoint(NAME, Path(folder)), device="cpu") as llm,
    ):
        result = llm.ask(texture(448, 448), "What is this?", max_tokens=2, ignore_eos=True)
        calls = {method: partial(result.saliency, method=method) for method in METHODS}
        for name, call in (calls | {"gradients at the pixels": partial(result.gradients, "pixels")}).items():
            resident = start_measuring()
            call()
            print(f"{name}: {megabytes('VmHWM') - resident:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
