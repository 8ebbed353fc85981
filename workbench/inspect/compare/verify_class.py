"""Verify a model that runs through transformers' class against a fresh copy of that class, run by itself."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.errors import InputError
from workbench.inspect.compare.layer_reader import LayerReader, first_difference, row_error, stage_name
from workbench.inspect.compare.reference_pictures import open_visual
from workbench.inspect.compare.verify_answer import check_answer
from workbench.inspect.compare.verify_layers import StageComparator, comparing_blocks
from workbench.inspect.compare.verify_report import Stage
from workbench.models.loading.assembly import open_checkpoint
from workbench.models.transformers import own_pass
from workbench.models.transformers.family import TransformersFamily
from workbench.models.transformers.model import attending_by, capped
from workbench.runtime.query import Chat
from workbench.runtime.run import Run


@dataclass(frozen=True)
class ClassReading:
    inputs: dict[str, Any]
    shared: list[str]  # what the reference had to take from us
    notes: list[str]

    @property
    def prompt_ids(self) -> list[int]:
        return self.inputs["input_ids"][0].tolist()


class _Head(nn.Module):
    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.linear, self._config = whole.get_output_embeddings(), whole.get_decoder().config

    def forward(self, hidden: Tensor) -> Tensor:
        return capped(self.linear(hidden), self._config)


def read(run: Run, family: TransformersFamily) -> ClassReading:
    """The request as the processor reads it."""
    opened = [open_visual(run, index) for index in range(len(run.prompt.spans))]
    pictures = [picture for entry in opened if (picture := entry.visual.original) is not None]
    splits = {entry.visual.settings.get("do_image_splitting") for entry in opened}
    if len(splits) > 1 or (splits == {False} and len(opened) == 1 and family.traits.splits_only_alone):
        raise InputError(
            "transformers' processor cannot split these pictures as do_image_splitting asks, so there is "
            "nothing to verify against: leave that setting out."
        )
    options, text = family.pictures.options(next(iter(splits), None)), _text(run, family)
    shared = ["the decoded upright picture"] * any(entry.shared for entry in opened)
    notes = [note for entry in opened for note in entry.notes]
    if text is not None and (pictures or not family.traits.one_line):
        return ClassReading(own_pass.process(family.processor, text, pictures, **options), shared, notes)
    text = family.placeholders["image"] * len(pictures)
    inputs = own_pass.process(family.processor, text, pictures, **options) if pictures else {}
    ids = torch.tensor([run.prompt.token_ids])
    if family.traits.two_way == "prompt":
        inputs["token_type_ids"] = torch.zeros_like(ids)
    else:
        types = {"token_type_ids", "mm_token_type_ids"} & inputs.keys()
        inputs |= dict.fromkeys(types, (ids == family.feature_token).long())
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return ClassReading(inputs, ["the token ids", *shared], notes)


def compare(
    run: Run,
    family: TransformersFamily,
    reading: ClassReading,
    weights: str | os.PathLike[str] | None,
    comparator: StageComparator,
    budget: int,
) -> list[Stage]:
    """The stages from the embeddings on. The tower is the class's own on both sides, so it is one stage."""
    checkpoint = family.checkpoint
    if weights is not None:
        checkpoint = open_checkpoint(weights, hf_overrides=checkpoint.overrides)
    other = family if weights is None else TransformersFamily(checkpoint)
    if first_difference(*([f.title, f.spec.layers, f.spec.width] for f in (family, other))) is not None:
        raise InputError(
            f"reference={checkpoint.name!r} is another architecture than {family.checkpoint.name!r}: "
            "give the same model."
        )
    checkpoint.fetch_weights()
    whole = own_pass.load_whole(checkpoint, other.lora or family.lora, torch.float32)
    decoder, inputs = whole.get_decoder(), own_pass.with_answer(reading.inputs, run.answer_ids, family.traits)
    rows = np.arange(inputs["input_ids"].shape[1])
    latest = embeddings = LayerReader(run, "embed", rows, budget).read()
    normed = []

    def compare_embeddings(module: nn.Module, args: Any, options: dict[str, Any]) -> None:
        error = row_error(embeddings, options["inputs_embeds"][0])
        # A picture's rows have been through the whole tower, and have gathered each block's rounding.
        name, limit = stage_name("embed"), comparator.unit * (16 if run.prompt.spans else 2)
        comparator.stages[name] = Stage(name, error, limit, error)

    def carry(layer: int, x: Tensor) -> Tensor:
        nonlocal latest
        latest = x
        return x

    reader = LayerReader(run, "resid_post", rows, budget)
    capped_scores = any(outline.rule.softcap for outline in family.outlines)  # which SDPA cannot do
    with (
        attending_by(whole, "eager" if capped_scores else decoder.config._attn_implementation),
        decoder.register_forward_pre_hook(compare_embeddings, with_kwargs=True),
        decoder.norm.register_forward_hook(lambda module, args, output: normed.append(output[0])),
        comparing_blocks(decoder.layers, "resid_post", reader.read, carry, comparator, embeddings),
    ):
        whole(**inputs, use_cache=False, logits_to_keep=1)
    answer = slice(len(run.prompt) - 1, -1)
    last = check_answer(
        run, decoder.norm, _Head(whole), latest[answer], normed[0][answer], comparator, budget
    )
    return [*comparator.stages.values(), *last]


def _text(run: Run, family: TransformersFamily) -> str | None:
    """The prompt as transformers renders it. None if it cannot say it."""
    body = run.query.body
    if isinstance(body, Chat):
        texts = [part.text for turn in body.turns for part in turn.parts if part.kind == "text"]
        if any(map(family.tokenizer.special_pattern.search, texts)):  # which we keep as text
            return None
        return own_pass.render(family.processor, family.traits, body.turns, **body.variables)
    is_whole = isinstance(body, str) and body.count(family.placeholders["image"]) == len(run.prompt.spans)
    return body if isinstance(body, str) and is_whole else None
