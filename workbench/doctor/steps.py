"""The first checks of `make gpu-check`. Each runs as `python -m workbench.doctor.steps NAME DEVICE`."""

import random
import sys
from typing import Any

import torch

from workbench import samples
from workbench.doctor.processes import CANNOT_RUN
from workbench.errors import InputError
from workbench.grounding import iou
from workbench.inspect.attention.combine import on_box
from workbench.llm import LLM
from workbench.result import Result
from workbench.samples import scenes
from workbench_kernels import select_ops
from workbench_kernels.selfcheck import check_ops

_MIN_IOU = 0.8


def answer(device: str) -> bool:
    """The main job. The bundled model understands only its own scenes, so only those have a right answer."""
    shapes = scenes.random_scene(random.Random(5))
    scene, question = scenes.render(shapes, 1200, 900), f"Find the {shapes[0].name}."
    true_box = shapes[0].xyxy(*scene.size)
    with LLM("shapes", device=device) as llm:
        try:
            found = llm.ask(scene, question)
        finally:
            print(llm.explain())  # after the answer, it also tells whether the graphs could be recorded
        print(f"\nA drawn scene: {question} -> {found.text}")
        overlap = iou(found.boxes[0], true_box) if found.boxes else 0.0
        print(f"  Boxes: {_corners(found)}. IoU with the true box: {overlap:.2f} ({_MIN_IOU} passes).")
        scene_map = found.attention()
        peak_on_shape = bool(on_box(scene_map.grid.numpy(), scene.size, true_box).hit)
        print(f"  {scene_map!r}. Its peak is {'on' if peak_on_shape else 'NOT on'} the shape.")

        photo = llm.ask(samples.photo("chelsea"), question, max_tokens=32)
        print(f"A photo, about which this model's answer means nothing: {photo.text}")
        print(f"  Boxes: {_corners(photo)}.")
        photo_map = photo.attention()
        finite = bool(photo_map.grid.isfinite().all())
        print(f"  {photo_map!r}. Its values are {'finite' if finite else 'NOT finite'}.")
        for drawable in found, scene_map, photo, photo_map:
            drawable.draw()
    return overlap >= _MIN_IOU and peak_on_shape and finite


def _corners(result: Result) -> list[list[int]]:
    return [[round(value) for value in box.xyxy] for box in result.boxes]


def verify(device: str) -> bool:
    with LLM("shapes", device=device) as llm:
        try:
            return verify_on_a_photo(llm)
        except InputError as error:
            if not isinstance(error.__cause__, ImportError):
                raise
            print(str(error.__cause__).strip().partition("\n")[0])
            print("transformers cannot load its own processor: install torchvision")
            raise SystemExit(CANNOT_RUN) from error


def verify_on_a_photo(llm: LLM, reference: str | None = None) -> bool:
    budget: dict[str, Any] = {"max_pixels": 256 * 28 * 28}
    sized = budget.keys() <= llm._runtime.family.media_settings["image"]
    asked = llm.ask(samples.photo("chelsea"), "What is this?", max_tokens=8, **budget if sized else {})
    report = asked.verify(reference=reference)
    print(report)
    return report.ok


def kernels(*devices: str) -> bool:
    """Compare the kernels that this machine would use with the reference."""
    healthy = True
    for device in map(torch.device, devices):
        dtypes = [torch.float32]
        if device.type == "cuda":
            has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
            dtypes = [*[torch.bfloat16] * has_bfloat16, torch.float16, torch.float32]
        for dtype in dtypes:
            print(f"Kernels on {device} in {str(dtype).removeprefix('torch.')}")
            # With its own check on, selection would swap a wrong kernel for the reference and so hide it.
            ops = select_ops(device, dtype, self_check=False)
            for name, check in check_ops(ops, device, dtype).items():
                choice, verdict = ops.choices[name], "ok" if check.ok else "FAILED"
                detail = choice.reason if choice.backend == "reference" and check.ok else check
                print(f"  {name:<17} {choice.backend:<11}{verdict:<8}{detail}")
                healthy &= check.ok
    return healthy


if __name__ == "__main__":
    steps: dict[str, Any] = {"answer": answer, "verify": verify, "kernels": kernels}
    raise SystemExit(0 if steps[sys.argv[1]](sys.argv[2]) else 1)
