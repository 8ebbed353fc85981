"""Whole steps at real shapes with no memory: on fake CUDA tensors, and on the meta device.

A fake card catches a tensor left on the CPU. The meta device has no values, so it catches every host read.
"""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.kernels.triton_launches import recorded_launches
from tests.support.cases import moving_texture, texture
from workbench import SamplingParams
from workbench.bench.shapes import SHAPES, write_metadata
from workbench.engine.job import Job
from workbench.engine.request import Request
from workbench.engine.runner import Runner
from workbench.engine.scheduling.blocks import BlockPool
from workbench.engine.scheduling.scheduler import Scheduler
from workbench.layers.weights.parameter import allocate
from workbench.media import MediaOptions
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.registry import family_of
from workbench.runtime.parsing import from_question
from workbench.runtime.prompting import PromptBuilder
from workbench_kernels import select_ops

EVERY_SETTING = SamplingParams(
    top_p=0.9, top_k=40, min_p=0.1, repetition_penalty=1.1, presence_penalty=1, logit_bias={3: 1}, logprobs=2
)


@pytest.mark.parametrize("device", ["cuda", "meta"])
@pytest.mark.parametrize("shape", SHAPES)
def test_prefill_and_decode_stay_on_the_device_and_read_nothing_back(tmp_path, shape, device):
    write_metadata(shape, tmp_path)
    family = family_of(Checkpoint.find(tmp_path))
    builder = PromptBuilder(family, 32768, MediaOptions(), {})
    media = [texture(448, 448), moving_texture(112, 112, 4)]
    prompts = [builder.build(from_question(given, "What is this?")) for given in (None, media)]
    scheduler = Scheduler(BlockPool(200, 200), 16, 8, 2048, caching=True)
    jobs = [
        Job(Request(prompt, params, 4), family.tokenizer)
        for prompt, params in zip(prompts, [SamplingParams(temperature=0), EVERY_SETTING])
    ]
    ops = select_ops(torch.device("cuda", 0), torch.bfloat16, self_check=False)
    model, card = (
        family.build_model(),
        torch.device(device, 0 if device == "cuda" else None),
    )

    fake = FakeTensorMode(allow_non_fake_inputs=True) if device == "cuda" else nullcontext()
    host_generator = mock.patch("torch.Generator", return_value=torch.Generator())
    no_pinning = mock.patch("torch.cuda.is_initialized", return_value=False)
    with fake, host_generator, no_pinning, recorded_launches() as launches, torch.no_grad():
        allocate(model, card, torch.bfloat16, torch.bfloat16)
        runner = Runner(model, ops, torch.bfloat16, card, 2**30)
        runner.reserve(200)
        for job in jobs:  # the second step mixes a decode with a prefill
            scheduler.add(job)
            chunks = scheduler.schedule()
            hidden = runner.forward(chunks, runner.prepare(chunks))
            summary = runner.choose(hidden[: len(chunks)], [chunk.sequence for chunk in chunks])
            jobs[0].expect(0)  # the second step takes this token from the device
    assert (summary.device.type, summary.shape) == (device, (2, 7))
    names = [launch.kernel.__name__ for launch in launches]
    assert (names.count("prefill_kernel"), names.count("decode_kernel")) == (
        2 * family.spec.layers,
        family.spec.layers,
    )
    assert {arg.device.type for launch in launches for arg in launch.args if torch.is_tensor(arg)} == {device}
