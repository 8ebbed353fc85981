"""One completion request, from its first byte to its last."""

import asyncio
import json
import secrets
import threading
from collections.abc import Generator
from dataclasses import replace
from time import perf_counter

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from workbench.runtime.query import Query
from workbench.runtime.run import Run
from workbench.server.fetching import Fetcher
from workbench.server.generation import Generation
from workbench.server.protocol import Body, ChatBody, TextBody
from workbench.server.queries import chat_query, text_queries
from workbench.server.refusals import Refusal, log
from workbench.server.replies import ChatReply, Json, Reply, TextReply, usage
from workbench.server.service import Service

_HUNG_UP = 499  # as nginx logs it
# A stalled upload would otherwise keep its place in the queue, and hold up a shutdown, for ever.
_UPLOAD_SECONDS = 120


class CompletionRequest:
    """Awaited as a plain ASGI call, because it has to notice a hang-up at every stage, streaming or not."""

    def __init__(self, service: Service, chat: bool, scope: Scope, receive: Receive, send: Send) -> None:
        self._service, self._chat, self._request, self._send = service, chat, Request(scope, receive), send
        self._id = f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._arrived = perf_counter()
        self._abandoned = threading.Event()
        self._fetcher = Fetcher(service.settings, self._abandoned)
        self._streaming = False
        self._log_parts: list[str] = []

    def __await__(self) -> Generator[object, None, None]:
        return self._run().__await__()

    async def _run(self) -> None:
        status = 200
        try:
            with self._service.request_slot():
                await self._answer_unless_abandoned(await self._receive_body())
        except ClientDisconnect:
            status = _HUNG_UP
        except Exception as error:
            refusal = Refusal.of(error, "messages" if self._chat else "prompt")
            status = refusal.status
            self._log_parts.append(ascii(str(refusal)[:200]))
            if self._streaming:
                await self._send_events([refusal.body], last=True)
            else:
                await self._respond(refusal.response())
        self._service.metrics.requests.labels(status).inc()
        log.info(
            "%s %d %.2f s %s", self._id, status, perf_counter() - self._arrived, " ".join(self._log_parts)
        )

    async def _receive_body(self) -> bytes:
        headers, limit = self._request.headers, self._service.settings.max_body_bytes
        # A web page can post forms and plain text to any address, but JSON only if CORS allows it.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal(415, "The body must be JSON: send the header Content-Type: application/json.")
        too_large = Refusal(
            413,
            f"The body is over {limit:,} bytes: send media by URL, or raise --max-body-bytes.",
            code="request_too_large",
        )
        if int(headers.get("content-length", 0)) > limit:
            raise too_large
        pieces, size = [], 0
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for piece in self._request.stream():
                    if (size := size + len(piece)) > limit:
                        raise too_large
                    pieces.append(piece)
        except TimeoutError:
            raise Refusal(
                408, f"The body did not arrive within {_UPLOAD_SECONDS} s: send it again."
            ) from None
        return b"".join(pieces)

    async def _answer_unless_abandoned(self, data: bytes) -> None:
        answering = asyncio.create_task(self._answer(data))
        # Once the body has been read, the only message left is that the connection has ended.
        watching = asyncio.ensure_future(self._request.receive())
        try:
            await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._abandoned.set()
            watching.cancel()
            answering.cancel()
            await asyncio.wait([answering])
        if answering.cancelled():
            raise ClientDisconnect
        answering.result()

    async def _answer(self, data: bytes) -> None:
        service = self._service
        body, queries = await service.on_worker(lambda: self._parse(data))
        cautions: list[str] = []
        runs = [await service.prepare(query, self._id, cautions) for query in queries]
        self._log_parts += [ascii(message[:200]) for message in cautions]
        reply_type = ChatReply if self._chat else TextReply
        model = service.model_name(body.model)
        reply = reply_type(self._id, model, body, service.runtime.tokenizer, cautions, runs[0].given_start)
        runs = await self._generate(runs, reply if body.stream else None)
        if body.stream:
            await self._send_events(reply.closing(runs), last=True)
        else:
            content = await service.on_worker(lambda: _as_json(reply.whole(runs)))
            await self._respond(Response(content, media_type="application/json"))

    def _parse(self, data: bytes) -> tuple[Body, list[Query]]:
        """On a worker: this parses megabytes, and waits for downloads."""
        service = self._service
        body = ChatBody.read(data) if self._chat else TextBody.read(data)
        self._log_parts += [f"user={name[:100]!a}" for name in (body.user, body.safety_identifier) if name]
        service.model_name(body.model)
        params = body.sampling(service.checkpoint_params, service.stated_sampling)
        if isinstance(body, ChatBody):
            queries = [chat_query(body, service.runtime, self._fetcher)]
        else:
            queries = text_queries(body)
        return body, [replace(query, params=params) for query in queries]

    async def _generate(self, runs: list[Run], streamed: Reply | None) -> list[Run]:
        service, submitted_after = self._service, perf_counter() - self._arrived
        generation = Generation(runs, stream=streamed is not None)
        try:
            async for batch in generation.progress():
                if streamed and batch:
                    events = [chunk for step in batch for chunk in streamed.chunks(*step)]
                    # Nothing is sent before the first token, so an earlier failure has its own status.
                    if not self._streaming:
                        await self._start_stream()
                        events = streamed.opening() + events
                    await self._send_events(events)
        finally:
            if runs := await generation.stop():
                service.recent.add(self._id, runs, self._fetcher.video_bytes)
                service.metrics.answered(runs, submitted_after, perf_counter() - self._arrived)
                self._log_parts.append("tokens={prompt_tokens}+{completion_tokens}".format(**usage(runs)))
        return runs

    async def _respond(self, response: Response) -> None:
        response.headers["x-request-id"] = self._id
        await response(self._request.scope, self._request.receive, self._send)

    async def _start_stream(self) -> None:
        self._streaming = True
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx would hold the pieces back
            (b"x-request-id", self._id.encode()),
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _send_events(self, events: list[Json], last: bool = False) -> None:
        lines = [*map(_as_json, events), *(["[DONE]"] if last else [])]
        if lines:
            data = "".join(f"data: {line}\n\n" for line in lines).encode()
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})


def _as_json(value: Json) -> str:
    # In ASCII, since some clients also end a line of the stream at U+2028.
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
