"""Several pictures and videos in one pass of the tower. The parity tests hold `encode` to transformers."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.support.cases import moving_texture, texture
from tests.support.families import BUILDERS
from workbench import Video
from workbench.layers.weights.parameter import allocate
from workbench.media import MediaOptions
from workbench.models import tower as tower_module
from workbench_kernels import select_ops


def mixed_visuals(family, name):
    sizes = (150, 100), (60, 260), (150, 100)
    visuals = [family.fit_image(texture(*size, seed), MediaOptions()) for seed, size in enumerate(sizes)]
    if name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl"):
        video = Video(np.stack(moving_texture(192, 128, 14)), fps=2)
        visuals.insert(1, family.fit_video(video, MediaOptions(), 10**4, presized=True))
    return visuals


def encode_many(llm, visuals):
    """The features, and the number of patches in each pass."""
    passes = []

    def encode(runner):
        tower = runner.model.visual
        with tower.register_forward_pre_hook(lambda _, args: passes.append(len(args[1].patches))):
            return tower.encode_many(visuals, runner.ops, runner.dtype)

    return llm._runtime.engine.call(encode), passes


@pytest.mark.parametrize("name", BUILDERS)
def test_features_are_those_of_each_visual_alone(tiny_llm, name, monkeypatch):
    llm = tiny_llm(name)
    family = llm._runtime.family
    visuals = mixed_visuals(family, name)
    alone = llm._runtime.engine.call(lambda r: [r.model.visual.encode(v, r.ops, r.dtype) for v in visuals])
    together, passes = encode_many(llm, visuals)
    assert len(passes) == 1
    torch.testing.assert_close(together, alone, atol=2e-5, rtol=2e-5)
    assert all(features.untyped_storage().nbytes() == features.nbytes for features in together)

    monkeypatch.setattr(tower_module, "_PATCHES_PER_PASS", 400)
    in_groups, passes = encode_many(llm, visuals)
    assert max(passes) <= max(400, *map(family.tower_spec.patches_per_step, visuals))
    torch.testing.assert_close(in_groups, alone, atol=2e-5, rtol=2e-5)
    assert encode_many(llm, []) == ([], [])


@pytest.mark.parametrize("name", BUILDERS)
def test_the_host_never_waits_for_a_fake_card(tiny_llm, name, monkeypatch):
    """A fake tensor cannot be read back. A copy to the card waits unless it is pinned and non-blocking."""
    family, card = tiny_llm(name)._runtime.family, torch.device("cuda", 0)
    visuals, tower, pinned, copies = mixed_visuals(family, name), family.build_tower(), [], []
    to = torch.Tensor.to

    def watched(tensor, *args, **options):
        moved = to(tensor, *args, **({} if options.get("non_blocking") else options))
        if moved.device != tensor.device:
            copies.append(any(tensor is other for other in pinned) and options.get("non_blocking"))
        return moved

    class Initialised:
        """Only the transfer module is told that CUDA is up."""

        from_numpy = staticmethod(torch.from_numpy)
        cuda = type("cuda", (), {"is_initialized": staticmethod(lambda: True)})

    monkeypatch.setattr("workbench.layers.transfer.torch", Initialised)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor) or tensor)
    monkeypatch.setattr(torch.Tensor, "to", watched)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        allocate(tower, card, torch.float16, torch.float16)
        features = tower.encode_many(visuals, select_ops(card, torch.float16, "reference"), torch.float16)
    assert len(copies) > len(visuals) and all(copies)
    assert [(len(own), own.device, own.dtype) for own in features] == [
        (visual.num_tokens, card, torch.float16) for visual in visuals
    ]
