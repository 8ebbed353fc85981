"""Ask an OpenAI-compatible server the same request, and name the cause if it answers otherwise."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath

from workbench.errors import InputError
from workbench.grounding import Box
from workbench.inspect.compare.layer_reader import first_difference
from workbench.inspect.compare.server_client import Client, Json, ServerRefusal, request_body
from workbench.inspect.compare.verify_report import Stage, Verification
from workbench.models.template import Turn
from workbench.runtime.query import Chat, Query
from workbench.runtime.run import Run, run_all
from workbench.taps import Capture

# A server does not say its dtype, so the limit allows for bfloat16, whose logits above 16 step by 0.125.
_LOGPROB_LIMIT = 0.25
_FLOAT32_ROUNDING = 1e-3
_BOX_LIMIT = 0.5  # pixels
_NO_PENALTY = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


@dataclass(frozen=True)
class ServerAnswer:
    """Whatever a server leaves out is None or empty."""

    prompt_tokens: int | None
    prompt_ids: list[int] | None
    token_ids: list[int]
    logprobs: list[float]
    leads: list[float]  # of the server's likeliest token over the one that it chose
    boxes: list[tuple[float, ...]] | None

    @classmethod
    def read(cls, reply: Json, run: Run) -> "ServerAnswer":
        choice = reply["choices"][0]
        entries = (choice.get("logprobs") or {}).get("content") or []
        best = [max(one["logprob"] for one in [e, *(e.get("top_logprobs") or [])]) for e in entries]
        boxes = choice.get("boxes")
        return cls(
            (reply.get("usage") or {}).get("prompt_tokens"),
            choice.get("prompt_token_ids") or reply.get("prompt_token_ids"),
            choice.get("token_ids") or _token_ids(run, choice["message"]["content"] or "", entries),
            [float(entry["logprob"]) for entry in entries],
            [top - entry["logprob"] for top, entry in zip(best, entries)],
            None if boxes is None else [tuple(box["xyxy"]) for box in boxes],
        )


def verify_server(run: Run, server: object, api_key: object, model: str | None) -> Verification:
    client, notes = Client(server, api_key), []
    request_body(run, "", False)  # what cannot be sent is refused before any call
    if run.params.temperature > 0:
        greedy = replace(run.query, params=replace(run.query.params, temperature=0, n=1))
        [run] = run_all(run.runtime, [greedy], False)
        notes.append("Two engines do not draw the same samples, so both answered again at temperature 0.")
    if any(not isinstance(tap, Capture) for tap in run.taps):
        notes.append("This result was edited inside the model, and the server's was not.")
    comparison = ServerComparison(run, client, model or _choose_model(run, client))
    stages = [replace(stage, detail=client.without_key(stage.detail)) for stage in comparison.stages()]
    theirs = comparison.theirs
    lacking = {"prompt's token count": theirs.prompt_tokens, "logprobs": theirs.logprobs}
    notes += [
        f"The server gave no {name}, so that stage is left out." for name, got in lacking.items() if not got
    ]
    name = client.without_key(f"{comparison.model} at {client.url}")
    return Verification(tuple(stages), name, "half-precision", (), tuple(notes))


class ServerComparison:
    """A stage that departs asks the server again, with one thing changed, to find the cause."""

    def __init__(self, run: Run, client: Client, model: str) -> None:
        self.run, self.client, self.model = run, client, model
        self._extensions = True
        try:
            self.theirs = self._ask(run)
        except ServerRefusal:
            self._extensions = False
            self.theirs = self._ask(run)

    def stages(self) -> list[Stage]:
        found = self._prompt, self._logprobs, self._answer(), self._boxes()
        return [stage for stage in found if stage is not None]

    def _ask(self, run: Run, **changes: object) -> ServerAnswer:
        reply = self.client.call(
            "/chat/completions", request_body(run, self.model, self._extensions) | changes
        )
        with suppress(LookupError, TypeError, AttributeError, ValueError):
            return ServerAnswer.read(reply, run)
        raise InputError(f"{self.client.url} did not answer with a chat completion: check the address.")

    @cached_property
    def _prompt(self) -> Stage | None:
        ours, count, ids = self.run.prompt.token_ids, self.theirs.prompt_tokens, self.theirs.prompt_ids
        if not count:
            return None
        if count != len(ours):
            detail = f"{len(ours):,} against the server's {count:,}. {self._why_another_length(count)}"
            return Stage("prompt tokens", abs(count - len(ours)), 0, detail=detail)
        if ids and len(ids) == count and (index := first_difference(ours, ids)) is not None:
            a, b = (self.run.runtime.tokenizer.decode(side[index : index + 4]) for side in (ours, ids))
            detail = (
                f"from token {index}, {a!r} against the server's {b!r}: another chat template or tokenizer"
            )
            return Stage("prompt tokens", sum(x != y for x, y in zip(ours, ids)), 0, detail=detail)
        return Stage("prompt tokens", 0, 0)

    def _why_another_length(self, count: int) -> str:
        run, spans = self.run, self.run.prompt.spans
        text = Run.prepare(run.runtime, _without_media(run.query), seed=0)
        theirs = self._ask(text, max_tokens=1, min_tokens=0).prompt_tokens if spans else count
        if theirs != len(text.prompt):
            return (
                f"The text alone takes {len(text.prompt):,} against {theirs}, so the server has another "
                "chat template, system prompt or tokenizer."
            )
        held = sum(span.visual.num_tokens for span in spans)
        tokens = held + count - len(run.prompt)
        has_video = any(span.visual.kind == "video" for span in spans)
        cause = (
            f"The text agrees, so the server has another pixel budget{' or frame rate' * has_video}: the "
            f"media take {held:,} tokens here and about {tokens:,} there."
        )
        spec, name = run.runtime.family.tower_spec, "max_pixels" if tokens < held else "min_pixels"
        guess = tokens // len(spans) * (spec.patch * spec.merge) ** 2
        for area in (int(guess * (1 + step / 10)) for step in (0, 1, -1, 2, -2, 4, -4, 8) if not has_video):
            with suppress(InputError):
                if (
                    len(Run.prepare(run.runtime, run.query.with_settings({name: area}), seed=0).prompt)
                    == count
                ):
                    return f"{cause} {name}={area} gives its count here."
        return f"{cause} Compare max_pixels and min_pixels with its --mm-processor-kwargs."

    @cached_property
    def _first(self) -> int | None:
        return first_difference(self.run.answer_ids, self.theirs.token_ids)

    @cached_property
    def _rival_logprob(self) -> float | None:
        """What we give the server's token, where the answers part."""
        run, index, ids = self.run, self._first, self.theirs.token_ids
        if index is None or index >= min(len(ids), len(run.answer_ids)):
            return None
        if ids[index] >= run.runtime.family.spec.vocab_size:
            return None
        request = run.replay(answer=ids[: index + 1], score_from=len(run.prompt) + index)
        return run.runtime.engine.run([request])[0].scores[0].logprob

    @cached_property
    def _logprobs(self) -> Stage | None:
        ours = [token.logprob for token in self.run.completions[0].tokens[: self._first]]
        ours += [] if self._rival_logprob is None else [self._rival_logprob]
        if not (gaps := [abs(a - b) for a, b in zip(ours, self.theirs.logprobs)]):
            return None
        worst, detail = max(gaps), ""
        if worst > _LOGPROB_LIMIT:
            detail = f"at token {gaps.index(worst)}"
            if self._prompt is None or self._prompt.ok:
                detail += ". The server may have other weights or another adapter, or read pictures otherwise"
        elif worst > _FLOAT32_ROUNDING:
            detail = "more than float32 rounding, as when one side computes in half precision"
        return Stage("logprobs", worst, _LOGPROB_LIMIT, detail=detail)

    def _answer(self) -> Stage:
        run, index = self.run, self._first
        if index is None:
            return Stage("answer", 0, 0)
        a, b = (
            repr(run.runtime.tokenizer.decode(ids[index : index + 1])) if index < len(ids) else "the end"
            for ids in (run.answer_ids, self.theirs.token_ids)
        )
        detail, margin = f"token {index} is {a} against the server's {b}", math.inf
        if self._rival_logprob is not None:
            margin = run.completions[0].tokens[index].logprob - self._rival_logprob
            detail += f", with a margin of {margin:.3g}"
        if self._prompt is None or self._prompt.ok:
            detail += self._why_another_token(index, margin)
        return Stage("answer", 1, 0, detail=detail)

    def _why_another_token(self, index: int, margin: float) -> str:
        run = self.run
        for name, off in _NO_PENALTY.items():
            if getattr(run.params, name) != off:  # it was sent
                continue
            with suppress(ServerRefusal):
                if self._ask(run, **{name: off}).token_ids[: index + 1] == run.answer_ids[: index + 1]:
                    return (
                        f". The server applies a {name} of its own, as from generation_config.json: "
                        f"sent {name}={off:g}, it chooses our token"
                    )
        if index < len(self.theirs.leads) and self.theirs.leads[index] > _FLOAT32_ROUNDING:
            return ". The server passed over its own likeliest token, so it has another penalty or bias"
        if margin < -_FLOAT32_ROUNDING:
            return ". A penalty, bias or constraint chose ours, and the server did not apply it alike"
        if self._rival_logprob is None:
            return ". One side stops earlier: compare their stop tokens and length limits"
        return ". That is nearly a tie, which rounding can tip" if margin <= 2 * _LOGPROB_LIMIT else ""

    def _boxes(self) -> Stage | None:
        run = self.run
        if not run.prompt.spans:
            return None

        def corners(token_ids: list[int]) -> list[tuple[float, ...]]:
            text = run.runtime.tokenizer.decode(token_ids)
            regions = run.runtime.family.parse_boxes(
                text, run.prompt.spans[-1].visual, run.given_start
            ).regions
            return [region.xyxy for region in regions if isinstance(region, Box)]

        ours, theirs = corners(run.answer_ids), corners(self.theirs.token_ids)
        if theirs and self.theirs.boxes:  # it knows the size at which it saw the picture
            theirs = self.theirs.boxes
        if len(ours) != len(theirs):
            return Stage(
                "boxes", math.inf, _BOX_LIMIT, detail=f"{len(ours)} against the server's {len(theirs)}"
            )
        if not ours:
            return None
        worst = max(abs(a - b) for pair in zip(ours, theirs) for a, b in zip(*pair))
        return Stage("boxes", worst, _BOX_LIMIT, detail="pixels, at the furthest edge" * (worst > _BOX_LIMIT))


def _token_ids(run: Run, text: str, entries: list[Json]) -> list[int]:
    """For a server that gives none: our ids for as far as it spells the same, and then its words in ours."""
    tokenizer, ours = run.runtime.tokenizer, run.answer_ids
    if text == run.completions[0].text:
        return list(ours)
    spelt = [bytes(entry.get("bytes") or entry["token"].encode()) for entry in entries]
    if not spelt:
        return tokenizer.encode(text)
    shared = first_difference([tokenizer.token_bytes(token) for token in ours], spelt)
    if shared is None:
        return list(ours)
    first, rest = (
        b"".join(part).decode(errors="replace") for part in (spelt[shared : shared + 1], spelt[shared + 1 :])
    )
    return [*ours[:shared], *tokenizer.encode(first), *tokenizer.encode(rest)]


def _without_media(query: Query) -> Query:
    assert isinstance(query.body, Chat)
    turns = (
        Turn(t.role, tuple(p for p in t.parts if p.kind in ("text", "markup"))) for t in query.body.turns
    )
    return Query(replace(query.body, turns=tuple(turns)))


def _choose_model(run: Run, client: Client) -> str:
    """The only one that the server lists, or the one with our adapter's or model's name."""
    listing, names = client.call("/models"), []
    with suppress(LookupError, TypeError):
        names = [str(entry["id"]) for entry in listing["data"]]
    facts = run.runtime.describe()
    ours = PurePath(facts.get("adapter", facts["model"])).name
    matching = names if len(names) == 1 else [name for name in names if PurePath(name).name == ours]
    if len(matching) != 1:
        raise InputError(
            client.without_key(f"{client.url} lists the models {names}: choose one with model=.")
        )
    return matching[0]
