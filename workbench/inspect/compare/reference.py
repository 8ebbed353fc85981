"""transformers' model on the CPU, and the request as its processor reads it."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.errors import InputError
from workbench.inspect.compare.reference_models import ADAPTERS, ProcessedMedia
from workbench.inspect.compare.reference_pictures import open_visual
from workbench.models.loading.adapter import Lora
from workbench.models.loading.adapting import adapt_transformers
from workbench.models.loading.assembly import open_checkpoint
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.loading.weights import NESTED_NAMES, list_weights, unnested
from workbench.progress import transformers_bars
from workbench.runtime.query import Chat
from workbench.runtime.run import Run

_POSITION_INPUTS = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")


@dataclass(frozen=True)
class Inputs:
    """The reference's reading of the prompt, followed by our answer."""

    prompt_ids: list[int]
    ids: Tensor  # int64 [prompt + answer]
    kinds: Tensor  # the same shape: 0 for text, 1 for a picture's token, 2 for a video's
    visuals: list[ProcessedMedia]
    grids: dict[str, Tensor]  # what multi-axis positions are made from
    shared: list[str]  # what the reference had to take from us
    notes: list[str]  # the deliberate differences that its pictures met


class Reference:
    """Its blocks keep their stored dtype, and are widened to float32 one at a time."""

    def __init__(self, run: Run, weights: str | os.PathLike[str] | None) -> None:
        import transformers

        own = run.runtime.family.checkpoint
        checkpoint = own if weights is None else open_checkpoint(weights, hf_overrides=own.overrides)
        _check(run, checkpoint)
        self.adapter = ADAPTERS[own.config["model_type"]]
        self.version: str = transformers.__version__
        has_processor = any(checkpoint.folder.glob("*processor_config.json"))
        folder = (checkpoint if has_processor else own).folder
        try:
            self.processor = _load_processor(folder, run)
            self.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
                folder, backend=self.adapter.backend()
            )
        except ImportError as error:
            raise InputError(
                "transformers' processor lacks a package: run pip install '.[reference]' in the clone."
            ) from error

        checkpoint.fetch_weights()
        tensors = list_weights(checkpoint)
        # Other weights that bring no adapter of their own stand in for our base.
        lora = Lora.read(checkpoint.adapter) if checkpoint.adapter else run.runtime.family.lora
        dtypes = {tensor.dtype for tensor in tensors if tensor.dtype.is_floating_point}
        self.stored: torch.dtype = reduce(torch.promote_types, dtypes)
        # SDPA never builds the query-by-key matrix.
        with transformers_bars():
            whole, report = transformers.AutoModelForImageTextToText.from_pretrained(
                checkpoint.folder,
                dtype=self.stored,
                attn_implementation="sdpa",
                output_loading_info=True,
                key_mapping=NESTED_NAMES if any(unnested(t.name) != t.name for t in tensors) else None,
                ignore_mismatched_sizes=bool(lora and lora.vocab_size),  # the adapter then brings the table
            )
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"transformers finds no {missing[0]} in {checkpoint.name!r} and would make it up: "
                "give a complete checkpoint as verify(reference=folder)."
            )
        if lora is not None:
            adapt_transformers(whole, lora, run.runtime.family.rename)
        self.config, self.model, self.head = whole.config, whole.model, whole.lm_head
        self.decoder = self.model.get_submodule(self.adapter.decoder)
        self.blocks: nn.ModuleList = self.model.get_submodule(self.adapter.blocks)
        narrow = {*self.blocks.parameters(), *self.decoder.layers.parameters()}
        self._parameters = set(whole.parameters())
        for parameter in self._parameters - narrow:
            parameter.data = parameter.data.float()

    def close(self) -> None:
        """Free the weights now, even if a traceback or a cycle still holds the modules."""
        for parameter in self._parameters:
            parameter.data = torch.empty(0)

    def known_fault(self, run: Run) -> str | None:
        """Warn of, and return, what this release of transformers is known to get wrong in this request."""
        from packaging.version import Version

        since = self.adapter.video_since
        has_video = any(span.visual.kind == "video" for span in run.prompt.spans)
        if not (since and has_video and Version(self.version).release < Version(since).release):
            return None
        fault = f"transformers {self.version} may misplace this model's video: install {since} or later."
        warnings.warn(fault, stacklevel=2)
        return fault

    def read(self, run: Run) -> Inputs:
        """One call of the processor for each picture, since each may have limits of its own."""
        opened = [open_visual(run, index) for index in range(len(run.prompt.spans))]
        visuals, family = [entry.visual for entry in opened], run.runtime.family
        every = [run.runtime.prompts.defaults, run.query.options, *(item.options for item in run.query.media)]
        resized = any(options.given().keys() - {"colour_profile"} for options in every)
        pieces = self._pieces(run)
        texts = pieces or [family.placeholders[visual.kind] for visual in visuals]
        batches = [self.adapter.process(self.processor, *pair, resized) for pair in zip(texts, visuals)]
        shared = [] if pieces else ["the token ids"]
        for visual, entry in zip(visuals, opened):
            if visual.kind == "video":
                shared.append("the sampled and resized frames of video, with their times")
            else:
                shared += ["the decoded upright picture"] * entry.shared + [
                    "the picture's size settings"
                ] * resized
                shared += ["the size of a very thin picture"] * self.adapter.is_thin(visual)

        ids = list(run.prompt.token_ids)
        if pieces:
            ids = [token for batch in batches for token in batch["input_ids"][0].tolist()]
            ids += self.processor.tokenizer.encode(pieces[-1], add_special_tokens=False)
            if self.adapter.ends_in_text:
                tokenizer = self.processor.tokenizer
                text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
                ids = tokenizer.encode(text, add_special_tokens=False)
        pads = {self.config.image_token_id: 1, getattr(self.config, "video_token_id", None): 2}
        kinds = [pads.get(token, 0) if visuals else 0 for token in ids] + [0] * len(run.answer_ids)
        found = {name: [torch.as_tensor(b[name]) for b in batches if name in b] for name in _POSITION_INPUTS}
        return Inputs(
            ids,
            torch.tensor(ids + run.answer_ids),
            torch.tensor(kinds),
            [self.adapter.seen(batch, self.config) for batch in batches],
            {name: torch.cat(parts) for name, parts in found.items() if parts},
            list(dict.fromkeys(shared)),
            [note for entry in opened for note in entry.notes],
        )

    def positions(self, inputs: Inputs) -> Tensor:
        """int64 [3, prompt + answer]."""
        if not inputs.grids:
            return torch.arange(len(inputs.ids)).expand(3, -1)
        found, _ = self.model.get_rope_index(
            inputs.ids[None], mm_token_type_ids=inputs.kinds[None], **inputs.grids
        )
        return found[:, 0]

    def _pieces(self, run: Run) -> list[str] | None:
        """The prompt as transformers renders it, cut after each placeholder. None if it cannot say it."""
        body = run.query.body
        if isinstance(body, Chat):
            texts = [part.text for turn in body.turns for part in turn.parts if part.kind == "text"]
            # We keep a user's "<|im_end|>" as text, and transformers would not.
            if any(map(run.runtime.tokenizer.special_pattern.search, texts)):
                return None
            known = ("image", "video") if self.adapter.has_video else ("image",)

            def entry(kind: str, text: str) -> dict[str, str]:
                if kind in ("text", "markup"):
                    return {"type": "text", "text": text}
                return {"type": kind if kind in known else "image"}

            messages = [
                {"role": turn.role, "content": [entry(part.kind, part.text) for part in turn.parts]}
                | ({"reasoning_content": turn.reasoning} if turn.reasoning else {})
                for turn in body.turns
            ]
            body = self.processor.apply_chat_template(messages, tokenize=False, **body.variables)
        if not isinstance(body, str):
            return None
        cuts = [0, *(match.end() for match in re.finditer(self.adapter.marker, body)), len(body)]
        if len(cuts) - 2 != len(run.prompt.spans):
            return None
        return [body[start:stop] for start, stop in pairwise(cuts)]


@contextmanager
def widened(block: nn.Module) -> Iterator[None]:
    stored = [(parameter, parameter.data) for parameter in block.parameters()]
    try:
        for parameter, data in stored:
            parameter.data = data.float()
        yield
    finally:
        for parameter, data in stored:
            parameter.data = data


def _load_processor(folder: Path, run: Run) -> Any:
    """transformers' video processor imports torchvision, which a request without video can do without."""
    import transformers

    has_video = any(span.visual.kind == "video" for span in run.prompt.spans)
    # SmolVLM2's processor cannot be built without its part for video.
    if (
        find_spec("torchvision")
        or has_video
        or run.runtime.family.checkpoint.config["model_type"] == "smolvlm"
    ):
        return transformers.AutoProcessor.from_pretrained(folder)
    whole = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
    parts = [name for name in whole.get_attributes() if name != "video_processor"]
    without_video: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: parts)})
    return without_video.from_pretrained(folder)


def _check(run: Run, reference: Checkpoint) -> None:
    family = run.runtime.family
    own = family.checkpoint
    if (model_type := own.config.get("model_type")) not in ADAPTERS:
        raise InputError(
            f"transformers has no model for {own.name!r} (model_type {model_type!r}), so there is nothing "
            "to verify against. wb.diff can still compare it across dtypes and kernels."
        )
    if scheme := reference.config.get("quantization_config"):
        raise InputError(
            f"{reference.name!r} is quantised ({scheme.get('quant_method')}), and the reference needs plain "
            "weights: name a dequantised copy, as in verify(reference=folder) or doctor's --reference."
        )
    other = type(family)(reference) if reference.config.get("model_type") == model_type else None
    if other is None or len({(f.tower_spec, f.spec.layers, f.spec.width) for f in (family, other)}) > 1:
        raise InputError(
            f"reference={reference.name!r} is another architecture than {own.name!r}: give the same model."
        )
