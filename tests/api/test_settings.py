"""A setting is declared once, and every way of giving it follows from that declaration."""

import argparse
import inspect
import json
import pydoc
import shlex
import subprocess
import sys
from dataclasses import fields
from importlib import import_module

import numpy as np
import pytest

import workbench as wb
from workbench.checks import declared
from workbench.engine.settings import EngineConfig
from workbench.media import MediaOptions
from workbench.models.loading.quantization import METHODS
from workbench.notebook import options
from workbench.runtime.parsing import from_question
from workbench.server.protocol import TextBody
from workbench.server.refusals import Refusal
from workbench.server.settings import Settings
from workbench.sweep.plan import plan_sweep
from workbench_kernels import KERNEL_SETS

CLASSES = wb.SamplingParams, MediaOptions, EngineConfig, Settings
# Tried in turn, so that a new setting needs no entry here.
TEXTS = (
    "2",
    "0.5",
    "image=2",
    "7=2",
    "fps=2",
    "pyav",
    "low",
    "awq",
    "reference",
    "native",
    "convert",
    'video={"fps":2}',
    'regex="a"',
    ".",
)
NEEDS = {"resized_height": {"resized_width": 2}, "resized_width": {"resized_height": 2}}


def example(cls, name):
    """A value other than the default that the declaration accepts, and the words that type it."""
    kind, flag = declared(cls)[name].kind, name.replace("_", "-")
    if kind.read is bool:
        value = not getattr(cls, name)
        return value, [f"--{flag}" if value else f"--no-{flag}"]
    for text in TEXTS:
        try:
            value = [kind.read(text)] if kind.is_list else kind.read(text)
            kind.check(name, value)
        except ValueError:
            continue
        if value != getattr(cls, name):
            return value, [f"--{flag}", text]
    raise AssertionError(f"No text in TEXTS suits {name}.")


def command(name, *words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    import_module(f"workbench.cli.{name}").configure(parser)
    return vars(parser.parse_args(words))


def magic(parser, words):
    return vars(parser.read(shlex.join(words), {}))


def body(**sent):
    return TextBody.read(json.dumps({"prompt": "a", **sent}).encode())


def check_request_setting(cls, name):
    value, words = example(cls, name)
    settings, part = {name: value, **NEEDS.get(name, {})}, "options" if cls is MediaOptions else "params"
    assert getattr(getattr(from_question(None, "a").with_settings(settings), part), name) == value
    if name != "n":  # a cell holds one answer
        _, [task] = plan_sweep(None, "a", None, None, {key: [one] for key, one in settings.items()})
        assert getattr(getattr(task.query(()), part), name) == value
    if declared(cls)[name].flag:
        axis = value if isinstance(value, list) else [value]
        assert command("ask", "a.png", "a", *words)[name] == magic(options.ASK, words)[name] == value
        assert command("sweep", *words)[name] == magic(options.SWEEP, words)[name] == axis
    if name == "prompt_logprobs":
        with pytest.raises(Refusal, match="not supported"):
            body(**settings)
    elif cls is wb.SamplingParams:
        assert getattr(body(**settings).sampling(wb.SamplingParams(), {}), name) == value


@pytest.mark.parametrize(("cls", "name"), [(cls, name) for cls in CLASSES[:2] for name in declared(cls)])
def test_a_request_setting_reaches_ask_sweeps_flags_magics_and_the_server(cls, name):
    check_request_setting(cls, name)


@pytest.mark.parametrize("name", declared(EngineConfig))
def test_an_engine_setting_reaches_llm_flags_and_magics(name, monkeypatch):
    value, words = example(EngineConfig, name)
    assert command("serve", "shapes", *words)[name] == magic(options.LOAD, words)[name] == value
    assert command("ask", "a.png", "a", *words)[name] == value
    assert inspect.signature(wb.LLM).parameters[name].default == getattr(EngineConfig, name)
    assert f"{name}: " in pydoc.render_doc(wb.LLM.__init__)
    monkeypatch.setattr("workbench.llm.Runtime", lambda model, config: config)
    assert getattr(wb.LLM("shapes", **{name: value})._runtime, name) == value


def test_server_settings_have_flags_and_only_six_settings_lack_one():
    for name in [name for name, entry in declared(Settings).items() if entry.flag]:
        value, words = example(Settings, name)
        assert command("serve", "shapes", *words)[name] == value
    without = {name for cls in CLASSES for name, entry in declared(cls).items() if not entry.flag}
    assert without == {
        "n",
        "logprobs",
        "prompt_logprobs",
        "structured_outputs",
        "keep_results",
        "keep_result_bytes",
    }


def test_the_panel_has_a_box_for_each_declaration_that_asks_for_one():
    from workbench.webui.settings import FIELDS, read_settings

    boxed = {name: example(cls, name) for cls in CLASSES for name, e in declared(cls).items() if e.box}
    texts = [boxed[field.name][1][1] if field.name in boxed else "" for field in FIELDS]
    assert read_settings(texts) == {name: value for name, (value, _) in boxed.items()}


def test_one_new_line_in_the_declarations_adds_a_setting_everywhere():
    script = """
import sys, types, workbench, pathlib
source = pathlib.Path(workbench.__file__).with_name("params.py").read_text(encoding="utf-8")
line = '    typical_p: float = setting(1.0, number(0, 1), "new", box=PanelBox("Typical p", "a number", "1"))'
module = sys.modules["workbench.params"] = types.ModuleType("workbench.params")
exec(source.replace("    top_k: int", line + "\\n    top_k: int"), vars(module))
from tests.api.test_settings import check_request_setting
from workbench.webui.settings import FIELDS
check_request_setting(module.SamplingParams, "typical_p")
assert "Typical p" in [field.label for field in FIELDS]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("cls", CLASSES)
def test_numbers_may_be_numpys_but_not_bool_or_nan(cls):
    for field in fields(cls):
        value, _ = example(cls, field.name)
        if type(value) in (int, float):
            others = NEEDS.get(field.name, {})
            stored = getattr(cls(**{field.name: np.array(value)[()]}, **others), field.name)
            assert stored == value and type(stored) is type(value)
            for bad in True, float("nan"), "2":
                with pytest.raises(wb.InputError, match=f"^{field.name}="):
                    cls(**{field.name: bad}, **others)


def test_a_list_flag_takes_words_and_variables_and_keeps_commas():
    args = options.ASK.read("--stop 'a, b' $more --stop c --logit-bias 1=2,3=-4", {"more": ["x", "y"]})
    assert (args.stop, args.logit_bias) == (["a, b", "x", "y", "c"], {1: 2, 3: -4})
    axes = command("sweep", "--stop", "a, b", "--stop-token-ids", "1,2", "--logit-bias", "1=2,3=-4")
    assert (axes["stop"], axes["stop_token_ids"], axes["logit_bias"]) == (["a, b"], [1, 2], [{1: 2, 3: -4}])


def test_the_declared_choices_cover_what_the_loader_offers():
    assert [EngineConfig(kernels=name).kernels for name in KERNEL_SETS] == list(KERNEL_SETS)
    assert [EngineConfig(quantization=name).quantization for name in METHODS] == list(METHODS)


def test_the_declarations_import_no_heavy_library():
    script = "import sys, workbench.cli.serve; assert not {'torch', 'numpy', 'PIL'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
