"""A hash of all that decides what an edit does, so that a changed edit never takes a saved answer."""

import hashlib
import secrets
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from copyreg import dispatch_table
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

import workbench
from workbench.inspect.edits.interventions import Intervention
from workbench.result import Result
from workbench.runtime.core import Runtime
from workbench.runtime.run import Run
from workbench.sweep.storage.provenance import describe_model

_STANDARD_LIBRARY, _OWN_PACKAGE = Path(sysconfig.get_path("stdlib")), Path(workbench.__file__).parent
# What Python itself keeps on a class.
_CLASS_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"),
    *("__annotations__", "__dataclass_fields__", "__dataclass_params__", "__orig_bases__"),
}


class EditDigests:
    """Hashes by content: a function by its code and the values that it names, and a result by its request.

    Installed code counts by its name. A value that cannot be read gets a random hash, and so never matches.
    """

    def __init__(self) -> None:
        self.unreadable: list[str] = []  # the types of such values
        self._known: dict[int, tuple[Any, bytes]] = {}  # the value is held, so that its id stays its own
        self._open: list[int] = []  # the values that are being hashed, outermost first
        self._cycles = 0

    def __call__(self, value: Any) -> bytes:
        if value is None or type(value) in (bool, int, float, complex, str, range, type(...)):
            return repr(value).encode()
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).digest()
        if id(value) in self._known:
            return self._known[id(value)][1]
        if id(value) in self._open:
            self._cycles += 1
            return b"up %d" % self._open[::-1].index(id(value))
        sha, cycles = hashlib.sha256(type(value).__qualname__.encode()), self._cycles
        self._open.append(id(value))
        for digest in map(self, self._parts(value)):
            sha.update(b"%d %b" % (len(digest), digest))
        self._open.pop()
        if self._cycles == cycles:  # or else the hash may lack a value that holds this one
            self._known[id(value)] = value, sha.digest()
        return sha.digest()

    def _parts(self, value: Any) -> Any:
        match value:
            case Intervention():
                arguments = value.arguments or value.call
                return value.call[0], arguments, value.target, value.function, value.donor, value.answer_ids
            case Result():
                return [value._run]
            case Run():
                pictures = [span.visual.digest for span in value.prompt.spans]
                tokens = value.prompt.token_ids, value.prompt.positions, value.answer_ids
                return value.runtime, *tokens, pictures, value.query.edits
            case Runtime():
                model = describe_model(value)
                return [model[name] for name in ("fingerprint", "dtype", "weights", "quantization")]
            case Tensor() if value.layout == torch.strided:
                flat = value.detach().cpu().contiguous().view(-1)
                return str(value.dtype), tuple(value.shape), _hashed(flat.view(torch.uint8).numpy())
            case np.ndarray() if not value.dtype.hasobject:
                return str(value.dtype), value.shape, _hashed(value)
            case _ if type(value) in (list, tuple):
                return value
            case _ if type(value) in (dict, MappingProxyType):
                return value.items()
            case set() | frozenset():
                return sorted(map(self, value))
            case CodeType():
                arguments = value.co_argcount, value.co_kwonlyargcount, value.co_varnames, value.co_freevars
                return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, *arguments
            case FunctionType():
                return _function_parts(value)
            case MethodType():
                return value.__func__, value.__self__
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget]
            case ModuleType():
                return [value.__name__]
            case type() if not _is_own_module(sys.modules.get(value.__module__)):
                return value.__module__, value.__qualname__
            case type():
                members = {k: v for k, v in vars(value).items() if k not in _CLASS_BOOKKEEPING}
                return value.__qualname__, value.__bases__, members
        return self._pickled_parts(value)

    def _pickled_parts(self, value: Any) -> Any:
        try:
            reduce = dispatch_table.get(type(value))
            state = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # a class may refuse in any way
            self.unreadable.append(type(value).__name__)
            return [secrets.token_hex(16)]
        if isinstance(state, str):  # the name of a global, which may wrap the user's function
            return getattr(value, "__module__", None), state, getattr(value, "__wrapped__", None)
        return [list(part) if isinstance(part, Iterator) else part for part in state]


def _hashed(array: np.ndarray) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()


def _function_parts(function: FunctionType) -> list[Any]:
    code, closure = function.__code__, []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            closure.append(cell.cell_contents)
    held = [closure, function.__defaults__, function.__kwdefaults__]
    if _is_installed(code.co_filename):
        return [function.__module__, code.co_qualname, *held]
    names = sorted(set(_names_in(code)))
    named = {name: function.__globals__[name] for name in names if name in function.__globals__}
    # Of a module of the user's own, it may read any attribute that it names.
    modules, attributes = [value for value in (*named.values(), *closure) if _is_own_module(value)], []
    for module in modules:
        found = {name: vars(module)[name] for name in names if name in vars(module)}
        modules += [value for value in found.values() if _is_own_module(value) and value not in modules]
        attributes.append(found)
    return [code, *held, vars(function), named, attributes]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_own_module(value: Any) -> bool:
    if not isinstance(value, ModuleType):
        return False
    places = [file] if (file := vars(value).get("__file__")) else list(vars(value).get("__path__", ()))
    return value.__name__ == "__main__" or any(Path(p).is_absolute() and not _is_installed(p) for p in places)


def _is_installed(file: str) -> bool:
    path = Path(file)
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or any(map(path.is_relative_to, (_STANDARD_LIBRARY, _OWN_PACKAGE)))
