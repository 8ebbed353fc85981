"""Build Qwen-VL-Chat's tokenizer from qwen.tiktoken, a list of byte strings and their ranks."""

import base64

from workbench.errors import InputError
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.tokenizer import Tokenizer, spell_bytes

BOX_TAGS = ("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>")
_SPECIALS = (
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *(f"<|extra_{number}|>" for number in range(205)),
    *BOX_TAGS,
    *("<img>", "</img>", "<imgpad>"),
)
_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    import tokenizers
    from tokenizers import decoders, models, normalizers, pre_tokenizers

    ranks = _read_ranks(checkpoint)
    first_special = checkpoint.config["visual"]["image_start_id"] - _SPECIALS.index("<img>")
    if max(ranks.values()) >= first_special:
        raise InputError(
            f"The qwen.tiktoken of {checkpoint.name!r} runs into the special tokens, which start at "
            f"{first_special}: use the file that came with config.json."
        )
    # tiktoken joins any two neighbours that spell a token, the lowest rank first.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    specials = {name: first_special + index for index, name in enumerate(_SPECIALS)}
    backend = tokenizers.Tokenizer(models.BPE(ranks | specials, merges, ignore_merges=True))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(specials))
    return Tokenizer(backend, {})


def _read_ranks(checkpoint: Checkpoint) -> dict[str, int]:
    path = checkpoint.folder / "qwen.tiktoken"
    if not path.is_file():
        raise InputError(f"{checkpoint.name!r} has no qwen.tiktoken: copy the vocabulary there too.")
    try:
        rows = (line.split() for line in path.read_bytes().splitlines() if line)
        ranks = {spell_bytes(base64.b64decode(token, validate=True)): int(rank) for token, rank in rows}
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}): download it again.") from error
    if not ranks.keys() >= set(spell_bytes(bytes(range(256)))):
        raise InputError(f"{path} lacks some single bytes, so it is cut short: download it again.")
    return ranks
