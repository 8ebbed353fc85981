"""The OpenAI API over a loaded model. See docs/server.md."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from workbench.checks import check_names, declared
from workbench.errors import InputError
from workbench.server.background import Server, bind, require_extra
from workbench.server.settings import Settings

if TYPE_CHECKING:
    from workbench.llm import LLM

__all__ = ["Server", "serve"]


def serve(llm: LLM, *, host: str = "127.0.0.1", port: int = 0, **settings: Any) -> Server:
    """Serve `llm` in the background, on a free port unless one is given. It stays usable meanwhile.

    The settings, such as `api_key` and `allowed_local_media_path`, are listed in docs/server.md.
    """
    from workbench.llm import LLM

    if not isinstance(llm, LLM):
        raise InputError(f"serve takes a loaded model, not a {type(llm).__name__}: wb.serve(wb.LLM(name)).")
    require_extra()
    check_names("server setting", settings, declared(Settings))
    checked = Settings(**settings)
    return Server(llm._runtime, bind(host, port), checked)
