"""SentencePiece vocabularies, against the tokenizers library by itself."""

import pytest
from tokenizers import normalizers, pre_tokenizers

from tests.support.other_models import llama_tokenizer
from workbench.models.tokenizer import Tokenizer

TEXTS = ["the red<image>the red", "<s> the  red\n\n猫 é</s>", "<image>\n", " red"]


@pytest.fixture(params=["first", "always", "never", "normalizer"])
def pair(request):
    loaded = llama_tokenizer(image_token="<image>")
    backend = loaded.backend_tokenizer
    if request.param == "normalizer":  # as Llama 2 was published
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=request.param, split=False)
    return Tokenizer.of(loaded, "test"), backend


def test_markup_gets_the_same_ids(pair):
    ours, theirs = pair
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False).ids


def test_text_comes_back_as_it_was_and_stays_text(pair):
    ours, _ = pair
    for text in TEXTS:
        ids = ours.encode_text(text)
        assert ours.decode(ids) == text
        assert not any(map(ours.is_special, ids))
    assert [ours.token_bytes(token) for token in ours.encode_text("é")] == [b"\xc3", b"\xa9"]
