"""Text to token ids and back, for byte-level vocabularies."""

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
        decoder = type(loaded.backend_tokenizer.decoder).__name__
        if decoder != "ByteLevel":
            raise InputError(
                f"{checkpoint.name!r} has a {decoder} tokenizer; only byte-level BPE is supported."
            )
        return cls(loaded.backend_tokenizer, loaded.special_tokens_map)

    def encode_text(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text has half a surrogate pair at character {error.start}: remove it."
            ) from None
        # Only the batch calls release the GIL, without which a long text stops every other thread.
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode(self, markup: str, erase: str = "") -> list[int]:
        """`erase` is dropped from the text between special tokens, once those have been found."""
        ids: list[int] = []
        for index, piece in enumerate(self.special_pattern.split(markup)):
            ids += [self.special_ids[piece]] if index % 2 else self.encode_text(piece.replace(erase, ""))
        return ids

    def count_at_least(self, markup: str, enough: int) -> int:
        """A lower bound on the number of tokens. Reading stops once it reaches `enough`."""
        count = 0
        for start in range(0, len(markup), _PIECE_CHARACTERS):
            count += max(len(self.encode(markup[start : start + _PIECE_CHARACTERS])) - _TOKENS_PER_CUT, 0)
            if count >= enough:
                break
        return count

    def extend(self, token_ids: list[int], text: str) -> list[int]:
        """`token_ids` and then `text`, as if they had been tokenized together."""
        start = len(token_ids)
        while text and start and token_ids[start - 1] not in self._added:
            start -= 1
        return token_ids[:start] + self.encode_text(self.decode(token_ids[start:]) + text)

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special

    def token_bytes(self, token_id: int) -> bytes:
        """Possibly part of a character. Ids that only pad the embedding table have none."""
        if token_id in self._added:
            return self._added[token_id].encode()
        return bytes(_BYTE_OF[char] for char in self._backend.id_to_token(token_id) or "")

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        kept = (token for token in token_ids if not (skip_special_tokens and token in self._special))
        return b"".join(map(self.token_bytes, kept)).decode(errors="replace")
