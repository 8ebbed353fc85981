"""The one entry point."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from inspect import Signature, signature
from typing import TYPE_CHECKING, Any, Self

from workbench import foreign_names
from workbench.checks import check_dict, declared, own_settings
from workbench.engine.settings import EngineConfig
from workbench.errors import InputError
from workbench.grounding import Box
from workbench.grounding.reasoning import UNFINISHED
from workbench.inspect.edits.rerun import read_edits, with_edits
from workbench.media import MediaOptions
from workbench.models.loading.checkpoint import DEFAULT_MODEL
from workbench.params import SamplingParams
from workbench.result import Result, Stream
from workbench.runtime.answer import answer_parts
from workbench.runtime.core import Runtime
from workbench.runtime.parsing import from_messages, from_question, from_raw, from_settings
from workbench.runtime.query import Query
from workbench.runtime.reports import Plan, explain
from workbench.runtime.run import Run, run_all

if TYPE_CHECKING:
    from torch import nn

    from workbench.sweep import Sweep

Messages = Sequence[Mapping[str, Any]]
Captures = Any  # one `wb.capture(...)`, or a list of them
Params = SamplingParams | Sequence[SamplingParams] | None


def _with_keywords_of(settings: type, function: Any) -> Signature:
    *named, rest = signature(function).parameters.values()
    return Signature([*named, *signature(settings).parameters.values(), rest.replace(name="unknown")])


def _check_other_arguments(method: Any, given: Mapping[str, Any]) -> None:
    names = signature(method).parameters.keys() - {"unknown"}
    own_settings(f"{method.__name__} argument", given, names, foreign_names.CALL)


class LLM:
    """A vision-language model on its own engine. One instance may be used from several threads.

    `model` is a hub name, a folder, "shapes" for the bundled toy, or a transformers or PEFT model that is
    already loaded. The other arguments are listed in docs/engine.md.
    """

    def __init__(self, model: str | os.PathLike[str] | nn.Module = DEFAULT_MODEL, **settings: Any) -> None:
        own = own_settings("LLM argument", settings, ("model", *declared(EngineConfig)), foreign_names.ENGINE)
        self._runtime = Runtime(model, EngineConfig(**own))

    # help(), Jupyter and inspect.signature then show each setting with its type and default.
    __init__.__signature__ = _with_keywords_of(EngineConfig, __init__)  # type: ignore[attr-defined]

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        capture: Captures = (),
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **unknown: Any,
    ) -> list[Result]:
        """Continue raw prompts: each is text, or a dict with "prompt" or "prompt_token_ids", and optionally
        "multi_modal_data" and "mm_processor_kwargs".
        """
        _check_other_arguments(self.generate, unknown)
        listed = prompts if isinstance(prompts, list | tuple) else [prompts]
        shared = MediaOptions.parse(mm_processor_kwargs)
        queries = [replace(query, options=query.options.over(shared)) for query in map(from_raw, listed)]
        return self._answer(self._with_params(queries, sampling_params), use_tqdm, capture)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        capture: Captures = (),
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **unknown: Any,
    ) -> list[Result]:
        """Answer one conversation, or a list of them as one batch."""
        _check_other_arguments(self.chat, unknown)
        if chat_template_kwargs is not None:
            check_dict("chat_template_kwargs", chat_template_kwargs, "a dict")
        variables = {
            **(chat_template_kwargs or {}),
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
        }
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        options = MediaOptions.parse(mm_processor_kwargs)
        conversations = messages if several else [messages]
        queries = [replace(from_messages(one, variables), options=options) for one in conversations]
        return self._answer(self._with_params(queries, sampling_params), use_tqdm, capture)

    def ask(
        self,
        media: Any,
        prompt: str,
        *,
        system: str | None = None,
        capture: Captures = (),
        edits: Any = None,
        **settings: Any,
    ) -> Result:
        """Ask about a picture, a video, a list of them, or None. Greedy unless told otherwise.

        Any sampling or media setting is a keyword. So are `choices`, `regex`, `json_schema`, `prefill` and
        `thinking`: see docs/answers.md. `edits` is one edit or a list, as `Result.but` takes them.
        """
        query = from_question(media, prompt, system).with_settings(settings)
        if edits := read_edits(edits):
            query = with_edits(self._runtime, query, edits)
        [result] = self._answer([query], capture=capture)
        if answer_parts(result._run).final is None:
            warnings.warn(UNFINISHED, stacklevel=2)
        return result

    def stream(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Stream:
        """Answer one conversation piece by piece. The stream's `result` is the finished answer."""
        query = replace(from_messages(messages), options=MediaOptions.parse(mm_processor_kwargs))
        [query] = self._with_params([query], sampling_params)
        return Stream(Run.prepare(self._runtime, query))

    def ground(self, media: Any, description: str, **settings: Any) -> list[Box]:
        """The boxes of what is described, in original pixels, by this family's own grounding prompt."""
        from workbench.runtime.locating import grounding_query

        [result] = self._answer([grounding_query(self._runtime.family, media, description, settings)])
        if answer_parts(result._run).final is None:
            warnings.warn(UNFINISHED, stacklevel=2)
        elif result.outputs[0].finish_reason == "length":
            warnings.warn("The answer was cut off, so boxes may be missing: raise max_tokens.", stacklevel=2)
        return result.boxes

    def sweep(self, media: Any = None, prompt: Any = None, **axes: Any) -> Sweep:
        """Run every combination of the listed media, prompts and settings. See docs/sweeps.md."""
        from workbench.sweep import run_sweep

        return run_sweep(self._runtime, media, prompt, **axes)

    def calibrate_heads(self, examples: Any, **options: Any) -> Any:
        """Choose the heads for `r.attention(method="heads")`. See docs/attention.md."""
        from workbench.inspect.attention.calibration import calibrate_heads

        return calibrate_heads(self._runtime, examples, **options)

    def plan(self, media: Any, prompt: str = "", **settings: Any) -> Plan:
        """The size, token grid and memory that `ask` would come to, without running the model."""
        query = from_question(media, prompt).with_settings(settings)
        if not query.media:
            raise InputError("There is nothing to plan: give a picture or a video.")
        return Plan.of(Run.prepare(self._runtime, query, seed=0))

    def explain(self) -> str:
        """Which kernel serves each op, and why."""
        return explain(self._runtime)

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer with the chat template that `chat` uses, as vLLM scripts expect."""
        from transformers import AutoTokenizer

        checkpoint = self._runtime.family.checkpoint
        try:
            template = checkpoint.chat_template
        except InputError:  # a model such as PaliGemma has no chat format
            template = None
        return AutoTokenizer.from_pretrained(
            checkpoint.folder, chat_template=template, trust_remote_code=False
        )

    def reset_prefix_cache(self) -> None:
        """Forget cached prompts and pictures, so that the next request runs cold."""
        self._runtime.engine.reset_caches()

    def close(self) -> None:
        """Free the weights and caches. Results keep their text and boxes, but can no longer replay."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        facts = self._runtime.describe()
        adapter = ", adapter={adapter!r}" * (facts.get("adapter", facts["model"]) != facts["model"])
        rounded = ", quantization={quantization!r}" * bool(self._runtime.rounding)
        form = "LLM({model!r}" + adapter + ", device={device!r}, dtype={dtype!r}" + rounded + ")"
        return form.format(**facts)

    def _ask_streaming(self, media: Any, prompt: str, settings: Mapping[str, Any]) -> Stream:
        return Stream(Run.prepare(self._runtime, from_settings(media, prompt, settings)))

    def _with_params(self, queries: list[Query], params: Params) -> list[Query]:
        params = self._runtime.default_params() if params is None else params
        listed: Sequence[Any] = params if isinstance(params, list | tuple) else [params] * len(queries)
        if len(listed) != len(queries):
            raise InputError(
                f"{len(listed)} SamplingParams for {len(queries)} prompts: give one, or one each."
            )
        if not all(isinstance(entry, SamplingParams) for entry in listed):
            raise InputError("sampling_params must be a SamplingParams, or a list of them.")
        # The copy checks again whatever the caller has assigned since.
        return [replace(query, params=replace(entry)) for query, entry in zip(queries, listed)]

    def _answer(self, queries: list[Query], progress: bool = False, capture: Captures = ()) -> list[Result]:
        if capture:
            from workbench.inspect.tensors.capture_batch import run_capturing

            return [Result(run) for run in run_capturing(self._runtime, queries, capture, progress)]
        return [Result(run) for run in run_all(self._runtime, queries, progress)]
