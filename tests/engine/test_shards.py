"""How layers are dealt out, and whole steps of several ranks at real shapes on a fake card."""

import pickle
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.kernels.triton_launches import recorded_launches
from tests.support.cases import texture
from workbench import SamplingParams
from workbench.bench.shapes import write_metadata
from workbench.engine.inputs import StepInputs
from workbench.engine.job import Job
from workbench.engine.parallel.group import Group
from workbench.engine.parallel.runner import LeadRunner, WorkerRunner, WorkerStep
from workbench.engine.parallel.step import TapPlan
from workbench.engine.request import Request, Scored
from workbench.engine.scheduling.blocks import BlockPool
from workbench.engine.scheduling.scheduler import Scheduler
from workbench.layers.quantized.int4_formats import Scheme
from workbench.layers.step import Tapped
from workbench.layers.tapping import Tapper
from workbench.layers.weights.parameter import allocate
from workbench.media import MediaOptions
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.loading.quantization import use_quantized
from workbench.models.registry import family_of
from workbench.models.shards import plan_shards
from workbench.runtime.parsing import from_question
from workbench.runtime.prompting import PromptBuilder
from workbench.taps import Capture
from workbench_kernels import select_ops

HALF = torch.float16


class LoneGroup(Group):
    """Notes each collective in place of making it. It also stands for the workers, and notes their orders."""

    def __init__(self):
        self._backend = mock.Mock(allreduce="sum", broadcast="broadcast")
        self.calls, self.orders = [], []

    def _run(self, collective, x, options):
        assert x.is_contiguous()
        self.calls.append((collective, tuple(x.shape), x.dtype, x.device.type))
        return x

    @contextmanager
    def following(self, order):
        self.orders.append(pickle.dumps(order))
        yield self


def family_with(folder, shape, **changes):
    write_metadata(shape, folder)
    family = family_of(Checkpoint.find(folder))
    family.spec = replace(family.spec, **changes)
    return family


def runner_parts(family, shard, card, packed=False):
    model = family.build_model(shard)
    if packed:
        use_quantized(model, Scheme("gptq", 128), lambda stem: stem.startswith("model.layers."))
    for module in model.held().values():
        allocate(module, card, HALF, HALF)
    return model, select_ops(torch.device("cuda", 0), HALF, self_check=False), HALF, card, 2**30


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (12, 2), (28, 4), (64, 8), (32, 32)])
def test_every_head_and_neuron_has_one_owner(tmp_path, heads, kv_heads):
    spec = family_with(tmp_path, "qwen2-vl-7b", heads=heads, kv_heads=kv_heads).spec
    for ranks in range(1, heads + 1):
        shards = plan_shards(spec, ranks)

        def dealt(cuts):
            return [index for cut in cuts for index in range(cut.start, cut.stop)]

        assert dealt(shard.heads for shard in shards) == list(range(heads))
        assert dealt(shard.kv_heads for shard in shards if shard.first_with_kv) == list(range(kv_heads))
        assert dealt(shard.neurons for shard in shards) == list(range(spec.mlp_width))
        for shard in shards:
            assert shard.neurons.size and shard.neurons.start % 128 == 0
            # The kernels take local head h to read local KV head h // (heads / kv_heads).
            reads = np.repeat(dealt([shard.kv_heads]), shard.heads.size // shard.kv_heads.size).tolist()
            assert reads == [head // (heads // kv_heads) for head in dealt([shard.heads])] != []


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "gptq"])
def test_the_72b_steps_on_fake_devices(tmp_path, packed, ranks):
    """A fake card catches a tensor left on the CPU, and the meta device a host read. The first is slow, so
    there two layers stand for the eighty.
    """
    for device, layers in ("meta", 80), ("cuda", 2):
        family = family_with(tmp_path, "qwen2-vl-72b", mlp_width=29696 if packed else 29568, layers=layers)
        family.tower_spec = replace(family.tower_spec, depth=1)
        builder = PromptBuilder(family, 32768, MediaOptions(), {})
        prompt = builder.build(from_question(texture(280, 280), "What is this?"))
        job = Job(Request(prompt, SamplingParams(temperature=0), 4), family.tokenizer)
        scheduler = Scheduler(BlockPool(20, 20), 16, 8, 2048, caching=True)
        scheduler.add(job)
        card = torch.device(device, 0 if device == "cuda" else None)
        shards, first, last = plan_shards(family.spec, ranks), LoneGroup(), LoneGroup()

        fake = FakeTensorMode(allow_non_fake_inputs=True) if device == "cuda" else nullcontext()
        no_pinning = mock.patch("torch.cuda.is_initialized", return_value=False)
        with fake, no_pinning, recorded_launches() as launches, torch.no_grad():
            lead = LeadRunner(*runner_parts(family, shards[0], card, packed), first)
            worker = WorkerRunner(*runner_parts(family, shards[-1], card, packed))
            lead.reserve(20)
            for _ in "prefill", "decode":
                chunks = scheduler.schedule()
                summary = lead.choose(lead.forward(chunks, lead.prepare(chunks))[-1:], [job])
                worker.follow(pickle.loads(first.orders[-1]), last)
                job.append(Scored(7, 0.0, 1))

        def step(tokens, device=device, layers=layers):
            return [(name, (tokens, 8192), HALF, device) for name in ["broadcast"] + ["sum"] * 2 * layers]

        assert first.calls == last.calls == step(len(prompt)) + step(1)
        assert summary.device.type == device
        assert worker.cache.layers[0][0].shape == (20, 8 // ranks, 16, 128)
        names = [launch.kernel.__name__ for launch in launches]
        assert names.count("decode_kernel") == 2 * layers
        assert names.count("int4_product_kernel") == 2 * 4 * layers * packed


def test_ranks_with_unequal_heads_gather_long_attention_rows_in_step(tmp_path):
    family, tokens = family_with(tmp_path, "qwen2-vl-7b", layers=1), 2048
    inputs = StepInputs(np.zeros((6, tokens), int), np.zeros((1, tokens // 16), int), (0, tokens), (tokens,))
    tapped = Tapped(Tapper([Capture(site="pattern")]), 0, slice(0, tokens), np.arange(tokens))
    shards, groups = plan_shards(family.spec, 8)[2:4], [LoneGroup(), LoneGroup()]
    assert [shard.heads.size for shard in shards] == [3, 4]
    for shard, group in zip(shards, groups):
        with recorded_launches():
            worker = WorkerRunner(*runner_parts(family, shard, torch.device("meta")))
            worker.follow(WorkerStep(inputs, 200, False, TapPlan.of([tapped], 1)), group)
    rows = [shape[0] for _, shape, *_ in groups[0].calls if shape[1:] == (28, tokens)]
    assert groups[0].calls == groups[1].calls and len(rows) > 1 and sum(rows) == tokens
