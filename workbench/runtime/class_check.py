"""At load, check transformers' class inside our engine against its own forward pass.

A class may do what the engine does not: mask otherwise, mix tokens outside attention, or scale its logits.
Such a class is refused here, so that it never gives a wrong answer.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from workbench import samples
from workbench.engine.inputs import StepInputs
from workbench.engine.memory.kv_cache import KVCache
from workbench.errors import InputError
from workbench.layers.step import Step
from workbench.media import MediaOptions
from workbench.models.template import Part, Turn
from workbench.models.transformers import own_pass
from workbench.models.transformers.family import TransformersFamily, refusing
from workbench.models.transformers.model import ClassModel, attending_by
from workbench.models.transformers.outline import UnservedError
from workbench.models.transformers.tower import on_device
from workbench.prompt import Prompt
from workbench.runtime.parsing import from_question
from workbench.runtime.prompting import PromptBuilder
from workbench.runtime.query import Chat
from workbench_kernels import PAGE_SIZE, Ops

_QUESTION = "What is in the picture?"
_ANSWER = "A red circle."
# Of the logits, over their length. Half precision drifts by a few hundredths through a deep model.
_FLOAT32_ERROR, _HALF_ERROR = 1e-3, 0.15


@torch.no_grad()
def check_class(family: TransformersFamily, model: ClassModel, ops: Ops, dtype: torch.dtype) -> None:
    name = family.checkpoint.name
    with refusing(name, "a trial question"):
        picture = Image.open(samples.photo("shapes_red")).convert("RGB").resize((168, 140))
        prompt, inputs = _both_readings(family, [picture])
        if (our_ids := list(prompt.token_ids)) != (their_ids := inputs["input_ids"][0].tolist()):
            at = next((i for i, (a, b) in enumerate(zip(our_ids, their_ids)) if a != b), len(our_ids) - 1)
            a, b = (family.tokenizer.decode(ids[at : at + 3]) for ids in (their_ids, our_ids))
            raise UnservedError(name, f"its processor puts {a!r} into a prompt where we put {b!r}")
        answer = family.tokenizer.encode_text(_ANSWER)
        theirs = _own_logits(
            family, model, prompt, own_pass.with_answer(inputs, answer, family.traits), dtype
        )
        ours = _our_logits(model, ops, dtype, prompt, answer)
    error = float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())
    if not error <= (_FLOAT32_ERROR if dtype == torch.float32 else _HALF_ERROR):
        if not theirs.isfinite().all():
            raise InputError(
                f"{name!r} overflows in {dtype}, in transformers too: use 'bfloat16' or 'float32'."
            )
        raise UnservedError(name, f"its logits in the engine are {error:.2%} away from those of its own pass")
    try:
        with refusing(name, "a question about two pictures"):
            prompt, inputs = _both_readings(family, [picture, picture.rotate(90, expand=True)])
        family.one_picture_only = list(prompt.token_ids) != inputs["input_ids"][0].tolist()
    except InputError:
        family.one_picture_only = True


def _both_readings(family: TransformersFamily, pictures: list[Image.Image]) -> tuple[Prompt, dict[str, Any]]:
    """Our prompt and the processor's inputs. Tiles would only make the check slower."""
    processor, traits = family.processor, family.traits
    options = family.pictures.options(False)
    query = from_question(pictures, _QUESTION)
    if traits.one_line or processor.chat_template:
        turns = (Turn("user", (*(Part("image") for _ in pictures), Part("text", _QUESTION))),)
        query = replace(query, body=Chat(turns, {"add_generation_prompt": True}))
        text = own_pass.render(processor, traits, turns, add_generation_prompt=True)
    else:
        text = family.placeholders["image"] * len(pictures) + _QUESTION
        query = replace(query, body=text)
    defaults = MediaOptions(do_image_splitting=False if options else None)
    prompt = PromptBuilder(family, family.spec.context, defaults, {}).build(query)
    return prompt, own_pass.process(processor, text, pictures, **options)


def _own_logits(
    family: TransformersFamily, model: ClassModel, prompt: Prompt, inputs: dict[str, Any], dtype: torch.dtype
) -> Tensor:
    """The rows from the prompt's last on. On the way, what the decoder is given must be what we give it."""
    name, whole = family.checkpoint.name, model.whole
    places = np.arange(inputs["input_ids"].shape[1])

    def check_decoder(decoder: Any, args: Any, options: dict[str, Any]) -> None:
        for key in sorted(options.keys() - {"inputs_embeds", "attention_mask", "position_ids"}):
            if isinstance(options[key], Tensor | list) and not key.endswith("token_type_ids"):
                raise UnservedError(name, f"its decoder takes {key} beside the embeddings")
        ids = inputs["input_ids"][0].to(whole.device)
        is_text = ids != family.feature_token
        if not torch.allclose(options["inputs_embeds"][0, is_text], model.embed(ids[is_text]), rtol=0.01):
            raise UnservedError(name, "it changes the embeddings of tokens that are not a picture's")
        if (theirs := options.get("position_ids")) is not None:
            positions = torch.from_numpy(prompt.positions_of(0, len(places)))
            if not torch.equal(theirs[-3:].cpu(), model.angles(positions, positions[0]).cos):
                raise UnservedError(name, "it numbers its tokens otherwise than we do")

    def check_mask(index: int, attention: Any, args: Any, options: dict[str, Any]) -> None:
        mask, rule = options.get("attention_mask"), family.outlines[index].rule
        if (
            mask is None
            or ((mask[0, 0] == 0).cpu().numpy() != rule.visible(places, places, prompt.stretches)).any()
        ):
            raise UnservedError(name, f"layer {index} has an attention mask that we do not know")

    with ExitStack() as stack:
        stack.enter_context(attending_by(whole, "eager"))
        stack.enter_context(model.decoder.register_forward_pre_hook(check_decoder, with_kwargs=True))
        for index, layer in enumerate(model.decoder.layers):
            stack.enter_context(
                layer.self_attn.register_forward_pre_hook(partial(check_mask, index), with_kwargs=True)
            )
        rows = len(places) - len(prompt) + 1
        output = whole(**on_device(inputs, whole.device, dtype), use_cache=False, logits_to_keep=rows)
    return output.logits[0, -rows:].float()


def _our_logits(
    model: ClassModel, ops: Ops, dtype: torch.dtype, prompt: Prompt, answer: Sequence[int]
) -> Tensor:
    """The same rows from two steps, each of which also holds a token of another sequence."""
    device, ids = model.whole.device, [*prompt.token_ids, *answer]
    pages = -(-len(ids) // PAGE_SIZE)
    cache = KVCache(model.states, dtype, device)
    cache.reserve(pages + 1)
    table = np.array([[pages] * pages, range(pages)], np.int32)
    [span], rows = prompt.spans, []
    for other, (start, stop) in enumerate([(0, len(prompt)), (len(prompt), len(ids))]):
        columns = np.zeros((6, 1 + stop - start), np.int64)
        columns[:2] = [answer[other], *ids[start:stop]], [pages * PAGE_SIZE + other, *range(start, stop)]
        columns[3:, 0], columns[3:, 1:] = other, prompt.positions_of(start, stop)
        tokens, batch = StepInputs(columns, table, (0, 1, 1 + stop - start), (other + 1, stop)).to(device)
        embeddings = model.embed(tokens[0]).to(dtype)
        if not start:
            embeddings[torch.from_numpy(span.indices + 1)] = model.visual.encode(span.visual, ops, dtype)
        step = Step(ops, model.angles(tokens[3:], tokens[2]), tokens[1], batch, cache.layers)
        hidden = model.run_layers(embeddings, replace(step, stretches=[(), prompt.stretches]))
        rows.append(hidden[1:] if start else hidden[-1:])
    return model.logits(torch.cat(rows), ops)
