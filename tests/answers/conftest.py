import json

import pytest

import workbench as wb
from tests.support import checkpoints

# As Qwen3.5's: reasoning is on by default, and only that of the present question is shown.
THINKING_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.role == 'assistant' and (loop.last or preserve_thinking) %}"
    "<think>\n{{ turn.reasoning_content }}\n</think>\n\n{% endif %}"
    "{% for part in turn.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)


@pytest.fixture(scope="package")
def thinker(tmp_path_factory):
    """Random weights. As in Qwen3.5, each tag is one token that is not special."""
    from tokenizers import Tokenizer

    folder = checkpoints.build_qwen2_vl(tmp_path_factory.mktemp("thinker"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    for tag in "<think>", "</think>":
        config["added_tokens_decoder"][tokenizer.token_to_id(tag)] = {"content": tag, "special": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": THINKING_TEMPLATE}))
    with wb.LLM(folder, device="cpu") as llm:
        yield llm


@pytest.fixture(scope="package")
def closing(thinker):
    """Settings under which the model reasons for some tokens, and then closes the tag."""
    [tag] = thinker.get_tokenizer().encode("</think>")
    return {"temperature": 3, "seed": 1, "logit_bias": {tag: 10}, "max_tokens": 200}


@pytest.fixture(scope="package")
def picture():
    return wb.load_image(wb.samples.photo("shapes_red"))
