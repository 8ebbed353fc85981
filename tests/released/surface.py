"""Describe the public surface through the objects that a user is handed, and compare two descriptions."""

import contextlib
import inspect
import io
import re

import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import workbench as wb
import workbench_kernels
from workbench.cli import main
from workbench.samples import scenes
from workbench_kernels import selfcheck

PROTOCOLS = {"__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "_repr_html_"}
# Users build these themselves. Other classes only come back from calls, so their constructors may change.
CONSTRUCTED = {"Box", "LLM", "PagedBatch", "Point", "SamplingParams", "Segments", "Video"}
SCENE_NAMES = ["COLORS", "KINDS", "MOVES", "Shape", "random_clip", "random_scene", "render"]


def describe(llm):
    """{owner: {name: its arguments, or "" if it is no function}}."""
    modules = {
        "workbench": (wb, wb.__all__),
        "workbench.samples": (wb.samples, wb.samples.__all__),
        "workbench.samples.scenes": (scenes, SCENE_NAMES),
        "workbench_kernels": (workbench_kernels, workbench_kernels.__all__),
        "workbench_kernels.selfcheck": (selfcheck, ["check_ops"]),
    }
    surface = {
        owner: {name: _arguments(name, getattr(module, name)) for name in names if hasattr(module, name)}
        for owner, (module, names) in modules.items()
    }
    with wb.serve(llm) as server, contextlib.closing(wb.panel(llm)) as panel:
        objects = _objects(llm) | {"wb.serve()": server, "wb.panel()": panel}
        surface |= {owner: _members(value) for owner, value in objects.items()}
    return surface | _commands() | _magics()


def _objects(llm):
    """Edits and capture declarations are left out: users only pass them back."""
    red = wb.samples.photo("shapes_red")
    result = llm.ask(red, "What color is the circle?", max_tokens=2, logprobs=1)
    sweep = llm.sweep([red], "Hi", max_tokens=1, use_tqdm=False)
    stream = llm.stream([{"role": "user", "content": "Hi"}], wb.SamplingParams(max_tokens=1))
    list(stream)
    attention, verification = result.attention(), result.verify()
    examples = [(red, "What color is the circle?", (0, 0, 60 + 10 * n, 80)) for n in range(4)]
    return {
        "LLM": llm,
        "SamplingParams": wb.SamplingParams(),
        "Box": wb.Box("cat", (0, 0, 1, 1)),
        "Point": wb.Point("cat", (0, 0)),
        "Result": result,
        "result.outputs[0]": result.outputs[0],
        "result.outputs[0].logprobs[0][token]": next(iter(result.outputs[0].logprobs[0].values())),
        "result.attention()": attention,
        "result.attention().faithfulness()": attention.faithfulness([0.5], controls=1),
        "result.confidence()": result.confidence(),
        "result.layout": result.layout,
        "result.lens()": result.lens(),
        "result.scan()": result.scan(wb.occlude, grid=(1, 2)),
        "result.score()": result.score(["red"]),
        "result.verify()": verification,
        "llm.calibrate_heads()": llm.calibrate_heads(examples, top=1, use_tqdm=False, max_tokens=1),
        "llm.plan()": llm.plan(red),
        "llm.stream()": stream,
        "llm.sweep()": sweep,
        "llm.sweep()[0]": sweep[0],
        "llm.sweep().grid()": sweep.grid(),
        "wb.compare()": wb.compare(llm, red, ["Hi", "Hello"], max_tokens=1),
        "wb.diff()": wb.diff(result, result),
        "wb.explore()": wb.explore(result),
        "wb.load_video()": wb.load_video([red, red]),
        "select_ops()": workbench_kernels.select_ops(torch.device("cpu"), torch.float32),
    }


def _members(value):
    ours = [cls for cls in type(value).__mro__ if cls.__module__.startswith("workbench")]
    names = {name for cls in ours for name in (*vars(cls), *vars(cls).get("__annotations__", ()))}
    if not hasattr(value, "comm"):  # a widget's instance also holds the attributes of ipywidgets
        names |= set(getattr(value, "__dict__", ()))
    members = {}
    for name in sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS):
        defined = inspect.getattr_static(type(value), name, None)
        if isinstance(defined, classmethod):  # a constructor, from objects that users never hold
            continue
        is_method = inspect.isfunction(defined)
        members[name] = _arguments(name, getattr(value, name)) if is_method and name not in PROTOCOLS else ""
    return members


def _arguments(name, value):
    """As in "(media; prompt=None; *; top=5; **)". Semicolons separate, since a default may hold commas."""
    if not callable(value) or (inspect.isclass(value) and name not in CONSTRUCTED):
        return ""
    words = []
    for argument in inspect.signature(value).parameters.values():
        if argument.kind is argument.KEYWORD_ONLY and not {"*", "*args"} & set(words):
            words.append("*")
        if argument.kind is argument.VAR_POSITIONAL:
            words.append("*args")
        elif argument.kind is argument.VAR_KEYWORD:
            if argument.name != "unknown":  # that one only serves to refuse a name
                words.append("**")
        elif argument.default is argument.empty:
            words.append(argument.name)
        else:
            words.append(f"{argument.name}={argument.default!r}")
    return f"({'; '.join(words)})"


def _printed(function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        function(*arguments)
    return output.getvalue()


def _flags(help_text):
    """Only the lines that define a flag count, so a mention in another flag's help does not."""
    lines = re.findall(r"^  (-\S.*?)(?:  |$)", help_text, re.MULTILINE)
    return dict.fromkeys(sorted(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(lines))), "")


def _commands(*words):
    text = _printed(main, [*words, "--help"])
    commands = {" ".join(["$ workbench", *words]): _flags(text)}
    for name in re.findall(r"^    ([a-z][\w-]*)(?:  |$)", text, re.MULTILINE):
        commands |= _commands(*words, name)
    return commands


def _magics():
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))
    shell.restore_sys_module_state()  # it has replaced __main__
    wb.load_ipython_extension(shell)
    magics = {}
    for kind, prefix, body in ("line", "%", ()), ("cell", "%%", ("Hi",)):
        for name, magic in shell.magics_manager.magics[kind].items():
            if name.startswith("wb_"):
                magics[prefix + name] = _flags(_printed(magic, "--help", *body))
    return magics


def breaks(released, current):
    """What a program written against `released` would miss in `current`. Additions are no break."""
    found = []
    for name, arguments in released.items():
        if name not in current:
            found.append(f"{name} is gone")
        elif arguments and not _accepts(current[name], arguments):
            found.append(f"{name}{arguments} has become {name}{current[name]}")
    return found


def _accepts(current, released):
    if not current:
        return False
    (old_order, old), (new_order, new) = _parse(released), _parse(current)
    kept = all(name in new and default in (None, new[name]) for name, default in old.items())
    added_are_optional = all(new[name] is not None for name in new.keys() - old.keys())
    return kept and added_are_optional and new_order[: len(old_order)] == old_order


def _parse(arguments):
    """The positional names in order, and each name's default, which is None where it is required.

    `layer` and `layers` count as one name. The recorded program calls each with its released spelling.
    """
    order, defaults, positional = [], {}, True
    for word in filter(None, arguments[1:-1].split("; ")):
        name, equals, default = re.sub(r"^layers\b", "layer", word).partition("=")
        if name == "names" and "'rms_norm'" in default:  # check_ops lists every op, so a new op is no break
            default = "every op"
        if positional and name not in ("*", "**"):
            order.append(name)
        positional = positional and not name.startswith("*")
        if name != "*":
            defaults.setdefault(name, default if equals or name.startswith("*") else None)
    return order, defaults
