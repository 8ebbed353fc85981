"""Our decoder beside llama.cpp's, at 16, 8 and 4 bits, on random weights of one shape."""

import ctypes
import logging
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from workbench.bench import shapes
from workbench.bench.cases import GREEDY, UNTIMED_STEPS, Figures, Work, random_prompts
from workbench.bench.our_engine import OurEngine
from workbench.bench.report import compared
from workbench.bench.rounds import Side, closing_all, take_turns
from workbench.bench.table import Table
from workbench.errors import EngineError, InputError

# Our `quantization`, and the format that a user of llama.cpp would take in its place.
WIDTHS = {None: "BF16", "int8": "Q8_0", "int4": "Q4_0"}
PREFILL_TOKENS = 282
# llama.cpp's attention slows more than ours as the context grows, so short prompts are to its advantage.
PROMPT_TOKENS = 16
_INSTALL = "pip install --no-binary llama-cpp-python '.[llama-cpp]'"


class LlamaCpp:
    def __init__(self, file: Path, batch: int, longest: int) -> None:
        self.llama = llama = _library()
        model_params, params = llama.llama_model_default_params(), llama.llama_context_default_params()
        model_params.n_gpu_layers = 0
        params.n_seq_max, params.n_ctx = batch, batch * longest
        params.n_batch = max(params.n_batch, batch * PROMPT_TOKENS)
        params.n_threads = params.n_threads_batch = torch.get_num_threads()
        model = llama.llama_model_load_from_file(bytes(file), model_params)
        self.context = model and llama.llama_init_from_model(model, params)
        if not self.context:
            raise EngineError(f"llama.cpp could not load {file.name}.")
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.batch = llama.llama_batch_init(params.n_batch, 0, 1)

    def decode(self, prompts: Sequence[Sequence[int]], steps: int, sampling: Mapping[str, float]) -> Figures:
        """As `OurEngine.decode`, but always greedy."""
        self.llama.llama_memory_clear(self.llama.llama_get_memory(self.context), True)
        times, position = [perf_counter()], 0
        for _ in range(1 + UNTIMED_STEPS + steps):
            prompts, position = self._step(prompts, position), position + len(prompts[0])
            times.append(perf_counter())
        return {"first": times[1] - times[0], "step": (times[-1] - times[1 + UNTIMED_STEPS]) / steps}

    def _step(self, inputs: Sequence[Sequence[int]], position: int) -> list[list[int]]:
        """The next token of each sequence."""
        batch, length = self.batch, len(inputs[0])
        batch.n_tokens = len(inputs) * length
        for index in range(batch.n_tokens):
            sequence, offset = divmod(index, length)
            batch.token[index], batch.pos[index] = inputs[sequence][offset], position + offset
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
            batch.logits[index] = offset == length - 1
        if status := self.llama.llama_decode(self.context, batch):
            raise EngineError(f"llama_decode returned {status}.")
        logits = self.llama.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (len(inputs), self.vocabulary)).argmax(1)[:, None].tolist()


def compare(
    shape: str, scratch: Path, settings: Mapping[str, Any], batches: Sequence[int], rounds: int, steps: int
) -> Table:
    """The two engines take turns at one width, and are closed before the next."""
    _check(shape, settings)
    checkpoint, wide = str(shapes.write_checkpoint(shape, scratch)), scratch / "BF16.gguf"
    write_gguf(shape, wide)
    decodes = {f"Decode, batch {n}": (random_prompts(n, PROMPT_TOKENS), steps, GREEDY) for n in batches}
    works = [Work(name, "decode", arguments) for name, arguments in decodes.items()]
    prefill = Work(
        f"Prefill, {PREFILL_TOKENS} tokens", "decode", (random_prompts(1, PREFILL_TOKENS), 1, GREEDY)
    )
    longest = max(PREFILL_TOKENS, PROMPT_TOKENS + steps) + UNTIMED_STEPS + 2
    table = Table(
        f"Random {shape} beside llama.cpp, in tokens a second",
        ["Ours", "Theirs", "Work", "workbench", "llama.cpp", "Ratio"],
    )
    table.notes.append(
        f"{f'Medians of {rounds} rounds' if rounds > 1 else 'One round'} on {torch.get_num_threads()} "
        f"threads, with llama-cpp-python {version('llama-cpp-python')}. {steps} decode steps after prompts "
        f"of {PROMPT_TOKENS} tokens."
    )
    for quantization, format_name in WIDTHS.items():
        ours = {"max_num_seqs": max(batches), **settings, "device": "cpu", "quantization": quantization}
        sides = [
            Side("workbench", True, OurEngine, checkpoint, ours),
            Side("llama.cpp", False, LlamaCpp, _converted(wide, format_name), max(batches), longest),
        ]
        with closing_all(sides):
            take_turns(sides, lambda turn: [*works, prefill] if turn else works[:1], rounds)
        counts = [*((work, "step", n) for work, n in zip(works, batches)), (prefill, "first", PREFILL_TOKENS)]
        for work, figure, tokens in counts:
            row = compared(work.name, [side.figure(work.name, figure) for side in sides], tokens, digits=2)
            table.rows.append([quantization or "bfloat16", format_name, *row])
        table.notes += [
            f"{side.name} beside {format_name}, {work}: {cell}. {why}"
            for side in sides
            for work, (cell, why) in side.problems.items()
        ]
    return table


def write_gguf(shape: str, file: Path) -> None:
    """The decoder alone, in bfloat16 and with no vocabulary."""
    import gguf

    width, mlp_width, layers, heads, kv_heads, vocabulary, tied = shapes.SHAPES[shape]
    writer, kv_width = gguf.GGUFWriter(file, "qwen2"), width // heads * kv_heads
    writer.add_context_length(32768)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(mlp_width)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    tensors = {"token_embd.weight": (vocabulary, width), "output_norm.weight": (width,)}
    tensors |= {} if tied else {"output.weight": (vocabulary, width)}
    layer: dict[str, tuple[int, ...]] = {"attn_norm.weight": (width,), "ffn_norm.weight": (width,)}
    for name, outputs in {"q": width, "k": kv_width, "v": kv_width}.items():
        layer |= {f"attn_{name}.weight": (outputs, width), f"attn_{name}.bias": (outputs,)}
    layer |= {"attn_output.weight": (width, width), "ffn_down.weight": (width, mlp_width)}
    layer |= {"ffn_gate.weight": (mlp_width, width), "ffn_up.weight": (mlp_width, width)}
    tensors |= {f"blk.{index}.{name}": size for index in range(layers) for name, size in layer.items()}
    noise = (0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))).bfloat16()
    values = np.resize(noise.view(torch.int16).numpy(), width * max(vocabulary, mlp_width, width))
    for name, size in tensors.items():
        if len(size) == 1:
            writer.add_tensor(name, np.full(size, name.endswith("weight"), np.float32))
        else:
            matrix = values[: np.prod(size)].reshape(size)
            writer.add_tensor(name, matrix, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _converted(wide: Path, format_name: str) -> Path:
    """The file in that format, made by llama.cpp's own quantiser."""
    llama, file = _library(), wide.with_stem(format_name)
    if file != wide:
        params = llama.llama_model_quantize_default_params()
        params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{format_name}")
        if llama.llama_model_quantize(bytes(wide), bytes(file), ctypes.byref(params)):
            raise EngineError(f"llama.cpp could not quantise the weights to {format_name}.")
    return file


def _library() -> Any:
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    return llama_cpp


def _check(shape: str, settings: Mapping[str, Any]) -> None:
    if shape not in shapes.SHAPES:
        raise InputError(
            f"The llama.cpp suite has no {shape}: give --shape one of {', '.join(shapes.SHAPES)}."
        )
    for name in settings.keys() & {"device", "dtype", "quantization"}:
        raise InputError(f"The llama.cpp suite runs every width on the CPU: leave out --{name}.")
    if not (find_spec("llama_cpp") and find_spec("gguf")):
        raise InputError(f"The llama.cpp suite needs llama-cpp-python and gguf: run {_INSTALL}.")
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if has_avx2 and b"AVX2 = 1" not in _library().llama_print_system_info():
        raise InputError(
            "This llama.cpp was built without AVX2, which makes it several times slower than it can be here. "
            f"Uninstall llama-cpp-python, and build it for this machine: {_INSTALL}."
        )
