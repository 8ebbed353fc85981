"""Send a run's request to an OpenAI-compatible server. The key goes to that address and nowhere else."""

import base64
import io
import json
import mimetypes
import urllib.request
from collections.abc import Mapping
from dataclasses import asdict
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

from PIL import Image

from workbench.errors import InputError
from workbench.inspect.edits.pixels import Painted
from workbench.media.images.loading import open_picture
from workbench.media.sources.files import MediaFile
from workbench.params import SamplingParams
from workbench.runtime.query import Chat, MediaItem
from workbench.runtime.run import Run

Json = dict[str, Any]
_TIMEOUT_SECONDS = 600
_EXTRA_TOKENS = 256  # how far the server may write past the end of our answer
_TOP_LOGPROBS = 5
# Settings that cannot change a greedy answer's tokens, or that the request sets for itself.
_NOT_SENT = ("n", "seed", "top_p", "top_k", "min_p", "logprobs", "prompt_logprobs", "detokenize")


class ServerRefusal(InputError):
    """The server did not accept the request's body."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> None:
        return None


class Client:
    def __init__(self, url: object, api_key: object) -> None:
        """No message repeats what was given, since a key may have been put in the wrong place."""
        try:
            parts = urlsplit(url.strip()) if isinstance(url, str) else None
        except ValueError:
            parts = None
        if parts is None or parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError("server must be an http or https address, as in 'http://127.0.0.1:8000/v1'.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise InputError("server has a password or a query in it: give the address alone, and api_key=.")
        key = api_key.strip() if isinstance(api_key, str) else api_key
        if key is not None and not (isinstance(key, str) and key.isascii() and key.isprintable()):
            raise InputError("api_key must be one line of ASCII text: copy it again.")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.url, self._key = f"{parts.scheme}://{parts.netloc}{path}", key
        # A proxy could not reach this machine's own server, and would be shown the key.
        proxies: dict[str, str] | None = {} if parts.hostname in ("localhost", "127.0.0.1", "::1") else None
        self._opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler(proxies))

    def call(self, route: str, body: Json | None = None) -> Any:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        request = urllib.request.Request(self.url + route, body and json.dumps(body).encode(), headers)  # type: ignore[arg-type]
        # Raised after the handlers, so that no chained error carries the request or the server's words.
        try:
            with self._opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.load(response)
        except HTTPError as error:
            with error:
                failure = self._refusal(route, error)
        except (OSError, HTTPException) as error:
            reason = self.without_key(str(getattr(error, "reason", error)))
            failure = InputError(f"Cannot reach {self.url} ({reason}): check that the server is running.")
        except ValueError:
            failure = InputError(f"{self.url}{route} did not answer in JSON: give the API's base address.")
        raise failure

    def without_key(self, text: str) -> str:
        """Some servers repeat the key that they were sent."""
        return text.replace(self._key, "[api_key]") if self._key else text

    def _refusal(self, route: str, error: HTTPError) -> InputError:
        where = f"{self.url}{route}"
        if 300 <= error.code < 400:
            target = self.without_key(error.headers.get("Location", "").partition("?")[0])
            return InputError(
                f"{where} redirects to {target!r}. That is not followed, so that the key and the pictures go "
                "only where you sent them: if you trust that address, give it as server=."
            )
        if error.code in (401, 403):
            remedy = "check api_key" if self._key else "give its key as api_key="
            return InputError(f"{where} refused access (HTTP {error.code}): {remedy}.")
        said = " ".join(self.without_key(error.read(2**16).decode(errors="replace")).split())[:400]
        kind = ServerRefusal if error.code in (400, 422) else InputError
        return kind(f"{where} answered HTTP {error.code}: {said}")


def request_body(run: Run, model: str, extensions: bool) -> Json:
    """Only the settings that the caller chose, so that the server's own defaults show as they would in use.

    `extensions` asks for token ids and keeps markup parts, which not every server accepts.
    """
    chat, family = run.query.body, run.runtime.family
    if not isinstance(chat, Chat):
        raise InputError("A raw prompt cannot be sent to a chat route: verify a result of ask() or chat().")
    options = [
        {
            name: value
            for name, value in item.options.over(run.query.options).given().items()
            if name in family.media_settings[item.source.kind]
        }
        for item in run.query.media
    ]
    shared = options[0] if options and all(own == options[0] for own in options) else {}
    media = (_media_part(item) | ({} if shared else own) for item, own in zip(run.query.media, options))
    markup = "markup" if extensions else "text"
    messages = [
        {
            "role": turn.role,
            "content": [
                next(media)
                if part.kind in ("image", "video")
                else {"type": markup if part.kind == "markup" else "text", "text": part.text}
                for part in turn.parts
            ],
        }
        for turn in chat.turns
    ]
    variables = dict(chat.variables)
    body = {
        "model": model,
        "messages": messages,
        **_sampling(run),
        "logprobs": True,
        "top_logprobs": _TOP_LOGPROBS,
    }
    if not variables.pop("add_generation_prompt", False):
        body["add_generation_prompt"] = False
    optional = {
        "continue_final_message": variables.pop("continue_final_message", False),
        "chat_template_kwargs": variables,
        "mm_processor_kwargs": shared,
        "return_token_ids": extensions,
    }
    return body | {name: value for name, value in optional.items() if value}


def _sampling(run: Run) -> Json:
    plain = asdict(SamplingParams())
    chosen: Json = {
        name: {k: v for k, v in value.items() if v is not None} if isinstance(value, Mapping) else value
        for name, value in asdict(run.params).items()
        if value != plain[name] and name not in _NOT_SENT
    }
    written = len(run.answer_ids) if run.completions else 0
    return chosen | {"max_tokens": min(chosen["max_tokens"], written + _EXTRA_TOKENS)}


def _media_part(item: MediaItem) -> Json:
    """A file goes as its own bytes, so that the server's decoding is checked too."""
    source = item.source
    if source.kind == "video":
        if not isinstance(file := source.content, MediaFile):
            raise InputError("A server takes a video as a file, and this one was given as frames: save it.")
        mime = mimetypes.guess_type(file.name)[0] or "video/mp4"
    elif not isinstance(source, Painted) and isinstance(file := source.kept(), MediaFile):
        with open_picture(file) as header:
            mime = Image.MIME.get(header.format or "", "image/png")
    else:
        buffer = io.BytesIO()
        source.picture("ignore").save(buffer, "PNG")
        file, mime = MediaFile("picture", buffer.getvalue()), "image/png"
    with file.open() as stream:
        url = f"data:{mime};base64,{base64.b64encode(stream.read()).decode()}"
    return {"type": f"{source.kind}_url", f"{source.kind}_url": {"url": url}}
