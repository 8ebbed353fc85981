"""Text to token ids and back, for byte-level and SentencePiece vocabularies."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable
from typing import Any

import regex

from workbench.errors import InputError
from workbench.models.loading.checkpoint import Checkpoint

# Byte-level BPE spells each byte with a printable character.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_CHAR_OF = {byte: char for char, byte in _BYTE_OF.items()}
_SPACE = "▁"  # as SentencePiece spells it
_BYTE_PIECE = regex.compile(r"<0x([0-9A-F]{2})>")
_PIECE_CHARACTERS = 1 << 15
_TOKENS_PER_CUT = 32  # what a cut through a word or a special token may add


def spell_bytes(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHAR_OF)


class Tokenizer:
    """Keeps markup apart from text: `encode` reads special tokens, and `encode_text` never does."""

    def __init__(self, backend: Any, template_tokens: dict[str, str]) -> None:
        """backend: a `tokenizers.Tokenizer`. template_tokens: names such as `eos_token`, for templates."""
        self._backend = copy.copy(backend)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        self._byte_level = "ByteLevel" in _steps(backend.decoder)
        # SentencePiece may put a space before the whole text, or before each run between special tokens.
        self._spaced, self._spaces_every_run = self._backend, False
        if not self._byte_level:
            self._take_off_leading_space()
        added = backend.get_added_tokens_decoder()
        self._added = {index: token.content for index, token in added.items()}
        self.special_ids = {token.content: index for index, token in added.items() if token.special}
        self._special = frozenset(self.special_ids.values())
        self.special_pattern = regex.compile(r"(\L<names>)", names=list(self.special_ids))
        self.template_tokens = template_tokens

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Tokenizer:
        from transformers import AutoTokenizer

        if not any((checkpoint.folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
            raise InputError(
                f"{checkpoint.name!r} has no tokenizer.json: save the tokenizer there too, "
                "or name the base model as tokenizer=."
            )
        try:
            loaded = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        except json.JSONDecodeError as error:
            raise InputError(
                f"A tokenizer file of {checkpoint.name!r} is not valid JSON ({error}): download it again."
            ) from error
        return cls.of(loaded, checkpoint.name)

    @classmethod
    def of(cls, loaded: Any, name: str) -> Tokenizer:
        """From one of transformers' tokenizers."""
        backend = getattr(loaded, "backend_tokenizer", None)
        steps = _steps(backend and backend.decoder)
        if not steps.keys() & {"ByteLevel", "ByteFallback", "Metaspace"}:
            raise InputError(
                f"{name!r} has a {next(iter(steps), type(loaded).__name__)} tokenizer; only byte-level BPE "
                "and SentencePiece in a tokenizer.json are supported."
            )
        return cls(backend, loaded.special_tokens_map)

    def _take_off_leading_space(self) -> None:
        """Leave `_backend` without it, for text that continues other text."""
        scheme = _steps(self._backend.pre_tokenizer).get("Metaspace", {}).get("prepend_scheme", "never")
        prepends = "Prepend" in _steps(self._backend.normalizer)
        if scheme == "never" and not prepends:
            return
        self._spaces_every_run = prepends or scheme == "always"
        layout = json.loads(self._backend.to_str())
        for step in (*_listed(layout["normalizer"]), *_listed(layout["pre_tokenizer"])):
            step.update(
                {"Prepend": {"prepend": ""}, "Metaspace": {"prepend_scheme": "never"}}.get(step["type"], {})
            )
        self._backend = type(self._backend).from_str(json.dumps(layout))
        self._backend.encode_special_tokens = True

    def encode_text(self, text: str) -> list[int]:
        """Text that follows other text, so no space is put before it."""
        return _encode(self._backend, text)

    def encode(self, markup: str, erase: str = "") -> list[int]:
        """`erase` is dropped from the text between special tokens, once those have been found."""
        ids: list[int] = []
        for index, piece in enumerate(self.special_pattern.split(markup)):
            backend = self._spaced if self._spaces_every_run or not index else self._backend
            ids += [self.special_ids[piece]] if index % 2 else _encode(backend, piece.replace(erase, ""))
        return ids

    def count_at_least(self, markup: str, enough: int) -> int:
        """A lower bound on the number of tokens. Reading stops once it reaches `enough`."""
        count = 0
        for start in range(0, len(markup), _PIECE_CHARACTERS):
            count += max(len(self.encode(markup[start : start + _PIECE_CHARACTERS])) - _TOKENS_PER_CUT, 0)
            if count >= enough:
                break
        return count

    def join(self, before: str, token_ids: list[int], after: str) -> list[int]:
        """Text, tokens and text, as if they had been tokenized together."""
        if not (before or after):
            return token_ids
        special = [index for index, token in enumerate(token_ids) if token in self._special]
        if not special:
            return self.encode_text(before + self.decode(token_ids) + after)
        first, last = special[0], special[-1] + 1
        head, tail = self.join(before, token_ids[:first], ""), self.join("", token_ids[last:], after)
        return head + token_ids[first:last] + tail

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special

    def token_bytes(self, token_id: int) -> bytes:
        """Possibly part of a character. Ids that only pad the embedding table have none."""
        if token_id in (self._added if self._byte_level else self._special):
            return self._added[token_id].encode()
        piece = self._backend.id_to_token(token_id) or ""
        if self._byte_level:
            return bytes(_BYTE_OF[char] for char in piece)
        byte = _BYTE_PIECE.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace(_SPACE, " ").encode()

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        kept = (token for token in token_ids if not (skip_special_tokens and token in self._special))
        return b"".join(map(self.token_bytes, kept)).decode(errors="replace")


def _encode(backend: Any, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text has half a surrogate pair at character {error.start}: remove it."
        ) from None
    # Only the batch calls release the GIL, without which a long text stops every other thread.
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def _steps(part: Any) -> dict[str, dict[str, Any]]:
    """The steps of a normalizer, a pre-tokenizer or a decoder, by type."""
    return {step["type"]: step for step in _listed(None if part is None else json.loads(part.__getstate__()))}


def _listed(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    steps = next(value for value in part.values() if isinstance(value, list))
    return [inner for step in steps for inner in _listed(step)]
