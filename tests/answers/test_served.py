"""Constraints and reasoning through OpenAI's client, and in the panel."""

import json

import pytest
from openai import BadRequestError, OpenAI

import workbench as wb
from tests.answers.test_constraints import ASKED, CHOICES, Thing


@pytest.fixture(scope="module")
def client(thinker):
    with wb.serve(thinker) as server, OpenAI(base_url=server.base_url, api_key="none") as client:
        yield client.chat.completions, {"model": server.model, "messages": ASKED}


def test_the_reasoning_has_its_own_field_whole_and_streamed(client, thinker, closing):
    chat, sent = client
    sent = sent | closing | {"extra_body": {"structured_outputs": {"choice": CHOICES}}}
    [r] = thinker.chat(ASKED, wb.SamplingParams(**closing, structured_outputs={"choice": CHOICES}))
    message = chat.create(**sent).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in chat.create(**sent, stream=True)]
    streamed = ["".join(getattr(d, name, None) or "" for d in deltas) for name in ("reasoning", "content")]
    assert [message.reasoning, message.content] == streamed == [r.reasoning, r.final_text]

    later = sent | {"messages": [*ASKED, message, *ASKED], "max_tokens": 1}
    bodies = [{"chat_template_kwargs": {"preserve_thinking": kept}} for kept in (False, True)]
    short, long = (chat.create(**later | {"extra_body": body}).usage.prompt_tokens for body in bodies)
    assert long - short > 6  # more than the tags and their newlines


def test_an_answer_cut_off_in_its_reasoning_has_no_content(client):
    chat, sent = client
    [choice] = chat.create(**sent, max_tokens=3, extra_body={"include_reasoning": False}).choices
    assert (choice.message.content, choice.message.reasoning) == (None, None)
    assert "inside its reasoning" in choice.warnings[0]


def test_response_format(client, thinker):
    chat, sent = client
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    reply = chat.parse(**sent, response_format=Thing, n=2, seed=0, temperature=1, extra_body=off)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Thing, Thing]
    closes = dict.fromkeys(thinker.get_tokenizer().encode("}"), 100)
    free = chat.create(
        **sent, response_format={"type": "json_object"}, logit_bias=closes, reasoning_effort="none"
    )
    assert json.loads(free.choices[0].message.content) == {}
    with pytest.raises(BadRequestError, match="Invalid type") as caught:
        bad = {"name": "a", "schema": {"type": "thing"}}
        chat.create(**sent, response_format={"type": "json_schema", "json_schema": bad})
    assert caught.value.param == "response_format"


def test_the_panel_and_its_script(thinker):
    pytest.importorskip("gradio")
    from tests.webui.test_tab import boxes, compare
    from workbench.webui import python
    from workbench.webui.tab import Tab

    tab, short = Tab(), {"max_tokens": "9"}
    columns = [["a", *boxes(choices="p, q", thinking="no")], ["a", *boxes(**short, prefill="So")]]
    page = compare(tab, thinker, [*columns, ["a", *boxes(**short)]])
    assert tab.compared[0].result.text in ("p", "q")
    assert page.count("<details") == 1 and "inside its reasoning" in page
    exec(python.comparison_script(thinker._runtime, tab.comparison), names := {})
    names["llm"].close()
    assert [r.text for r in names["results"]] == [answer.result.text for answer in tab.compared]
