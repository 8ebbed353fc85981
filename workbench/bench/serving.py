"""Throughput and latency over the OpenAI API, as clients see them."""

import base64
import http.client
import io
import json
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

from workbench.bench.table import Table
from workbench.checks import check_int
from workbench.errors import EngineError, InputError
from workbench.samples import scenes

_TIMEOUT_SECONDS = 3600


def measure_serving(
    base_url: str,
    clients: Sequence[int] = (1, 8, 64),
    *,
    requests_per_client: int = 2,
    min_requests: int = 8,
    max_tokens: int = 32,
    picture_side: int = 224,
) -> list[dict[str, Any]]:
    """A row for each number of clients, against a server without a key at `base_url` (".../v1").

    Each client streams one request after another: a JPEG and a question, answered with exactly
    `max_tokens` tokens. No two requests share a picture or a first page, as `cached_tokens` shows.
    """
    if urlsplit(base_url).scheme != "http":
        raise InputError(f"base_url={base_url!r}: give an address such as http://127.0.0.1:8000/v1.")
    counts = [check_int("clients", count, 1, 256) for count in clients]
    check_int("requests_per_client", requests_per_client, 1)
    check_int("min_requests", min_requests, 1)
    body = partial(_body, check_int("picture_side", picture_side, 28), check_int("max_tokens", max_tokens, 2))
    send = partial(_timed, base_url)
    send(body())  # compiles the kernels

    rows = []
    for count in counts:
        bodies = [body() for _ in range(max(count * requests_per_client, min_requests))]
        with ThreadPoolExecutor(count) as pool:
            began = perf_counter()
            timings = list(pool.map(send, bodies))
            seconds = perf_counter() - began
        rows.append({"clients": count, **_summary(timings, seconds)})
    return rows


def as_table(model: str, rows: Sequence[dict[str, Any]]) -> Table:
    columns = {"clients": "Clients", "requests_per_s": "Requests/s", "output_tokens_per_s": "Output tok/s"}
    for key, name in ("first_token", "First token"), ("per_token", "Per token"), ("latency", "Latency"):
        columns |= {f"{key}_p{rank}_ms": f"{name}, p{rank} (ms)" for rank in (50, 95)}
    cells = [[row[key] for key in columns] for row in rows]
    first = rows[0]
    note = (
        "Streamed over loopback. Each request has its own picture, "
        f"{first['prompt_tokens'] // first['requests']} "
        f"prompt tokens and {first['output_tokens'] // first['requests']} output tokens."
    )
    return Table(f"{model} over the OpenAI API", list(columns.values()), cells, [note])


def _body(side: int, max_tokens: int) -> bytes:
    # Unseeded, so that a second run against the same server is as cold as the first.
    rng = random.Random()
    shapes = scenes.random_scene(rng)
    picture, file = scenes.render(shapes, side, side), io.BytesIO()
    picture.paste(Image.frombytes("RGB", (8, 8), rng.randbytes(8 * 8 * 3)))
    picture.save(file, "JPEG", quality=90)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    question = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": f"Find the {shapes[0].name}."},
    ]
    request = {
        "messages": [
            {"role": "system", "content": f"{rng.randrange(10**11, 10**12)}"},
            {"role": "user", "content": question},
        ],
        "temperature": 0,
        "max_tokens": max_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        "return_token_ids": True,  # a token that has no text then has a chunk too
    }
    return json.dumps(request).encode()


def _timed(base_url: str, body: bytes) -> dict[str, float]:
    """The counts of tokens, and the seconds to the first token, for each later one, and to the last."""
    address = urlsplit(base_url)
    path = f"{address.path.rstrip('/')}/chat/completions"
    arrivals, usage = [], None
    with closing(http.client.HTTPConnection(address.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
        began = perf_counter()
        connection.request("POST", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise EngineError(f"The server answered {response.status}: {response.read(2000).decode()}")
        for line in response:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise EngineError(f"A request failed: {chunk['error']['message']}")
                usage = chunk["usage"]
                if any(choice.get("token_ids") for choice in chunk["choices"]):
                    arrivals.append(perf_counter() - began)
    if usage is None:
        raise EngineError("The server ended a stream early.")
    return {
        "prompt_tokens": usage["prompt_tokens"],
        "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        "output_tokens": usage["completion_tokens"],
        "first_token": arrivals[0],
        "per_token": (arrivals[-1] - arrivals[0]) / (usage["completion_tokens"] - 1),
        "latency": arrivals[-1],
    }


def _summary(timings: Sequence[dict[str, float]], seconds: float) -> dict[str, float]:
    row = {"requests": len(timings), "seconds": seconds}
    for name in "prompt_tokens", "cached_tokens", "output_tokens":
        row[name] = sum(timing[name] for timing in timings)
    row |= {f"{name}_per_s": row[name] / seconds for name in ("requests", "output_tokens")}
    for name in "first_token", "per_token", "latency":
        values = [timing[name] for timing in timings]
        row |= {f"{name}_p{rank}_ms": 1000 * float(np.percentile(values, rank)) for rank in (50, 95)}
    return row
