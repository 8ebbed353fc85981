"""CUDA graphs for decode steps, whose time would otherwise go to launching kernels."""

import gc
import threading
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from workbench.engine.inputs import StepInputs, fill_unread_ids
from workbench.layers.transfer import upload
from workbench_kernels import PAGE_SIZE, Ops, PagedBatch

# From `StepInputs.to`'s pair, and each sequence's row of recurrent state, to the last hidden states.
Forward = Callable[[Tensor, PagedBatch, Tensor], Tensor]
# Record a function's device work. Returns the tensor that it writes, and the way to run it again.
Recorder = Callable[[Callable[[], Tensor]], tuple[Tensor, Callable[[], object]]]

_LARGEST_BUCKET = 512
# Steps of its size that run eagerly before a graph that ran out of memory is tried again.
_RETRY_AFTER = 256
# torch allows one capture at a time in a process, however many engines it holds.
_CAPTURING = threading.Lock()


def why_no_graphs(
    device: torch.device, ops: Ops, enforce_eager: bool, recurrent: bool = False, experts: bool = False
) -> str | None:
    if device.type != "cuda":
        return "they need a card"
    if enforce_eager:
        return "enforce_eager=True"
    if ops.choices["paged_attention"].backend != "triton":
        return "the reference attention reads lengths on the host"
    if recurrent and any(ops.choices[op].backend != "triton" for op in ("causal_conv", "delta_rule")):
        return "the reference delta net reads lengths on the host"
    if experts and any(
        ops.choices[op].backend != "triton" for op in ("grouped_linear", "grouped_linear_fp8")
    ):
        return "the reference experts read the router's choices on the host"
    return None


class CudaRecorder:
    """Its graphs share one memory pool. That is safe, as a result is used before the next step runs."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, function: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], object]]:
        own = torch.cuda.current_stream()
        self._stream.wait_stream(own)
        try:
            # After a failed capture, `torch.cuda.graph` alone would leave this thread on the side stream.
            with _sole_capture(), torch.cuda.stream(self._stream):
                function()  # cuBLAS sets itself up per stream, which has to happen before the capture
                graph = torch.cuda.CUDAGraph()
                # Other threads, such as a notebook's own, may go on launching work meanwhile.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    output = function()
        finally:
            own.wait_stream(self._stream)
        return output, graph.replay


@contextmanager
def _sole_capture() -> Iterator[None]:
    """The collector is paused too: freeing an old graph or a dropped model would spoil the capture."""
    with _CAPTURING:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


@dataclass
class _Bucket:
    # int32 [6 + 1 + pages, size]: the rows of `StepInputs.tokens`, the context lengths, and the block table
    # on its side. The part that a step uses thus comes first, and goes up in one copy.
    inputs: Tensor
    query_starts: Tensor
    state_rows: Tensor
    recorded: tuple[Tensor, Callable[[], object]] | None = None
    retry_in: int = 0  # steps


class DecodeGraphs:
    """One graph per batch size, recorded at first use. Smaller batches are padded on the spare page.

    Every block table is as wide as the whole context, so a graph holds at any length.
    """

    def __init__(
        self,
        max_seqs: int,
        context: int,
        device: torch.device,
        new_recorder: Callable[[], Recorder] = CudaRecorder,
    ) -> None:
        largest = min(max_seqs, _LARGEST_BUCKET)
        self.sizes = [size for size in (1, 2, 4, *range(8, largest, 8)) if size < largest] + [largest]
        self.failure: str | None = None  # why all graphs were given up
        self.failed_sizes: dict[int, str] = {}  # why a batch size runs eagerly
        self._pages = -(-context // PAGE_SIZE)
        self._device = device
        self._new_recorder = new_recorder
        self._sampled = torch.zeros(max_seqs, dtype=torch.int64, device=device)
        self._recorder: Recorder | None = None
        self._buckets: dict[int, _Bucket] = {}

    def serves(self, sequences: int) -> bool:
        if self.failure is not None or sequences > self.sizes[-1]:
            return False
        size = self._size_for(sequences)
        if (bucket := self._buckets.get(size)) and bucket.retry_in:
            bucket.retry_in -= 1
            return False
        return size not in self.failed_sizes

    def drop(self) -> None:
        """Graphs hold the KV cache's addresses, so they must go whenever it moves."""
        self._buckets.clear()
        self._recorder = None

    def run(
        self,
        forward: Forward,
        inputs: StepInputs,
        sampled: Tensor | None = None,
        states: Sequence[Tensor] = (),
    ) -> Tensor:
        """A step of one token per sequence. `sampled` has the ids of tokens that are still unread.

        `states` are the recurrent layers' tensors. The result is valid until the next call.
        """
        count = len(inputs.context_lens)
        bucket = self._filled(self._size_for(count), inputs)
        if sampled is not None:
            self._sampled[: sampled.shape[0]] = sampled
        if bucket.recorded is None and states:
            self._record_recurrent(forward, bucket, states, inputs.rounds[0].rows[0])
            return self._unpack_and_run(forward, bucket)[:count]
        if bucket.recorded is None:
            return self._record(forward, bucket)[:count]
        output, replay = bucket.recorded
        replay()
        return output[:count]

    def _size_for(self, sequences: int) -> int:
        return self.sizes[bisect_left(self.sizes, sequences)]

    def _filled(self, size: int, inputs: StepInputs) -> _Bucket:
        if size not in self._buckets:
            self._buckets[size] = _Bucket(
                torch.zeros(7 + self._pages, size, dtype=torch.int32, device=self._device),
                torch.arange(size + 1, dtype=torch.int32, device=self._device),
                torch.zeros(size, dtype=torch.int32, device=self._device),
            )
        bucket, (count, width) = self._buckets[size], inputs.block_table.shape
        rows = np.zeros((7 + width, size), dtype=np.int32)
        rows[:6, :count], rows[7:, :count] = inputs.tokens, inputs.block_table.T
        rows[6] = inputs.context_lens + (1,) * (size - count)  # padding is one token, in slot 0 of page 0
        bucket.inputs[: len(rows)] = upload(rows, np.int32, self._device)
        for plan in inputs.rounds:
            bucket.state_rows.copy_(upload(plan.rows + [0] * (size - count), np.int32, self._device))
        return bucket

    def _unpack_and_run(self, forward: Forward, bucket: _Bucket) -> Tensor:
        """All that a graph holds."""
        tokens, size = bucket.inputs[:6].long(), bucket.inputs.shape[1]
        fill_unread_ids(tokens, self._sampled)
        table, lens = (
            bucket.inputs[7:].T.clone(memory_format=torch.contiguous_format),
            bucket.inputs[6].clone(),
        )
        batch = PagedBatch(table, bucket.query_starts, lens, tuple(range(size + 1)), (1,) * size, size)
        return forward(tokens, batch, bucket.state_rows)

    def _record_recurrent(
        self, forward: Forward, bucket: _Bucket, states: Sequence[Tensor], row: int
    ) -> None:
        """Record the step, and leave the states as they were, although every run advances them.

        Copies of all might not fit. So the first sequence keeps its `row`, and the rest use the spare one.
        """
        own_rows, saved = bucket.state_rows.clone(), [state[row].clone() for state in states]

        def rewind() -> None:
            for state, copy in zip(states, saved):
                state[row] = copy

        bucket.state_rows[1:] = 0
        self._record(forward, bucket, rewind, compared=slice(1))
        rewind()
        bucket.state_rows.copy_(own_rows)

    def _record(
        self,
        forward: Forward,
        bucket: _Bucket,
        rewind: Callable[[], None] = lambda: None,
        compared: slice = slice(None),
    ) -> Tensor:
        """Run the step eagerly, record it, and keep the graph only if it replays to the same values.

        A step writes the same keys to the same slots however often it runs.
        """
        step = partial(self._unpack_and_run, forward, bucket)
        expected = step()
        try:
            self._recorder = self._recorder or self._new_recorder()
            output, replay = self._recorder(step)
            output.fill_(torch.nan)
            rewind()
            replay()
        except RuntimeError as error:
            self._fail_size(bucket, error)
            return expected
        # cuBLAS may pick another algorithm under capture, so allow for rounding.
        slack = (
            16 * torch.finfo(output.dtype).eps * float(expected[compared].float().nan_to_num().abs().max())
        )
        if torch.allclose(output[compared], expected[compared], rtol=0, atol=slack, equal_nan=True):
            bucket.recorded = output, replay
        else:
            self.failure = f"for {len(expected)} sequences, the replay differs from the eager step"
            self.drop()
            warnings.warn(f"Decoding without CUDA graphs, which is slower: {self.failure}", stacklevel=2)
        return expected

    def _fail_size(self, bucket: _Bucket, error: RuntimeError) -> None:
        size = bucket.inputs.shape[1]
        self._recorder = None  # a broken capture may leave its memory pool unusable
        # Ending a capture can raise an error of its own, on top of the one that broke it.
        if any(isinstance(cause, torch.OutOfMemoryError) for cause in (error, error.__context__)):
            bucket.retry_in, outlook = _RETRY_AFTER, "for now"
        else:
            self.failed_sizes[size], outlook = str(error), "from here on"
        warnings.warn(
            f"Batches of {size} decode without a CUDA graph {outlook}, which is slower: {error}", stacklevel=2
        )
