"""Programs written against release 0.1.0. Each returns JSON. Add new ones, and never edit these."""

import base64
import contextlib
import io
import json
import os
import urllib.error
import urllib.request
from pathlib import Path
from unittest import mock

import torch

import workbench as wb
from workbench.cli import main

INPUTS = Path(__file__).with_name("inputs")
SCENE, CLIP = INPUTS / "scene.png", INPUTS / "clip.mp4"
FIND, COLOR, MOVE = "Find the green triangle.", "What color is the triangle?", "Which way does it move?"
SAMPLING = {
    "temperature": 3.0,
    "top_p": 0.99,
    "top_k": 40,
    "min_p": 0.001,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "seed": 7,
    "max_tokens": 8,
    "min_tokens": 2,
    "stop": ["never"],
    "stop_token_ids": [3],
    "ignore_eos": True,
    "skip_special_tokens": False,
}


def _answer(result):
    return {
        "text": result.text,
        "tokens": [" ".join(map(str, output.token_ids)) for output in result.outputs],
        "boxes": [[box.label, *box.xyxy] for box in result.boxes],
    }


def answers(llm):
    content = [{"type": "image", "image": str(SCENE)}, {"type": "text", "text": COLOR}]
    messages, greedy = [{"role": "user", "content": content}], wb.SamplingParams(temperature=0)
    video = {"min_frames": 2, "max_frames": 4, "video_start": 0, "video_end": 1, "total_pixels": 10**6}
    results = {
        "greedy": llm.ask(SCENE, FIND),
        "budget": llm.ask(SCENE, FIND, min_pixels=3136, max_pixels=12544),
        "resized": llm.ask(SCENE, FIND, resized_height=112, resized_width=168),
        "seeded": llm.ask(SCENE, COLOR, n=2, logit_bias={5: 1.0}, **SAMPLING),
        "video": llm.ask(CLIP, MOVE, fps=4, backend="pyav", **video),
        "frames": llm.ask(CLIP, MOVE, nframes=2),
        "chat": llm.chat(messages, greedy, use_tqdm=False)[0],
        "raw": llm.generate("Hi", wb.SamplingParams(**SAMPLING), use_tqdm=False)[0],
    }
    return {name: _answer(result) for name, result in results.items()} | {
        "stream": "".join(llm.stream(messages, greedy)),
        "ground": [box.xyxy for box in llm.ground(SCENE, "the green triangle")],
    }


def inspection(llm):
    result = llm.ask(SCENE, COLOR, capture=wb.capture("resid_post", layers=1, tokens="last"))
    vector = torch.ones(result.captured["resid_post"].shape[-1])
    edits = {
        "ablate": wb.ablate(heads=0, layers=1),
        "hook": wb.hook("resid_post", lambda tensor: tensor / 2, layer=1),
        "knockout": wb.knockout("picture", layers=0),
        "occlude": wb.occlude((0, 0, 20, 20)),
        "patch": wb.patch(result, "resid_post", layer=1),
        "steer": wb.steer("resid_post", vector, layer=1, scale=0.5),
    }
    result.lens(layer=1)
    result.scan(lambda layer: wb.ablate(0, layer), layers=[0], answer="green", token=0)
    return {
        "activations": result.activations("resid_post", layer=1)[-1, :3].tolist(),
        "attention": result.attention("green", layers=1, method="raw").grid.max().item(),
        "patch_attention": result.patch_attention((30, 20), layers=0).grid.max().item(),
        "captured": result.captured["resid_post"].flatten()[:3].tolist(),
        "score": dict(result.score(["green", "red"])),
        "edits": {
            name: result.but(edit, max_tokens=1, logprobs=0).outputs[0].cumulative_logprob
            for name, edit in edits.items()
        },
    }


def _request(url, body=None):
    """The status and the text of a reply."""
    headers = {"Authorization": "Bearer key", "Content-Type": "application/json"}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read().decode()


def routes(llm):
    """Every route, server setting and request field."""
    settings = {
        "api_key": "key",
        "served_model_name": "toy",
        "allowed_local_media_path": INPUTS,
        "allowed_private_media_hosts": (),
        "max_body_bytes": 1 << 20,
        "max_download_bytes": 0,
        "max_concurrent_requests": 4,
        "keep_results": 4,
        "keep_result_bytes": 1 << 24,
    }
    common = {"model": "toy", "user": "a", "safety_identifier": "a", "return_token_ids": True, "n": 1}
    common |= SAMPLING | {"logit_bias": {"5": 1.0}, "max_completion_tokens": 8, "stream": False}
    content = [{"type": "image_url", "image_url": {"url": SCENE.as_uri()}}, {"type": "text", "text": COLOR}]
    messages = [{"role": "user", "content": content}]
    chat = {
        "messages": messages,
        "logprobs": True,
        "top_logprobs": 1,
        "mm_processor_kwargs": {"max_pixels": 12544},
        "add_generation_prompt": True,
        "continue_final_message": False,
    }
    neutral = {"tools": [], "tool_choice": "none", "store": False, "response_format": {"type": "text"}}
    streamed = {"messages": messages, "temperature": 0, "stream": True}
    posts = {
        "chat": ("/v1/chat/completions", common | chat | neutral),
        "text": ("/v1/completions", common | {"prompt": "Hi", "logprobs": 1, "echo": False, "best_of": 1}),
    }
    with wb.serve(llm, **settings) as server:
        root = server.base_url.removesuffix("/v1")
        paths = "/health", "/metrics", "/v1/models", "/v1/models/toy", "/missing"
        found = {path: _request(root + path)[0] for path in paths}
        for name, (path, body) in posts.items():
            status, text = _request(root + path, body)
            assert status == 200, text
            found[name] = {
                key: value for key, value in json.loads(text).items() if key not in ("id", "created")
            }
        _, text = _request(root + posts["chat"][0], streamed | {"stream_options": {"include_usage": True}})
        *chunks, found["last event"] = [line[6:] for line in text.splitlines() if line.startswith("data: ")]
        *chunks, usage = map(json.loads, chunks)
        found["stream"] = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        found["stream tokens"] = usage["usage"]["total_tokens"]
    for name in posts:
        found[name]["usage"].pop("prompt_tokens_details", None)  # it depends on what was asked before
    return found


def environment_variables(llm):
    """Each is set to a value that is refused, which shows that it is read."""

    def refusal(variable, call):
        with mock.patch.dict(os.environ, {variable: "not valid"}):
            try:
                call()
            except wb.InputError as error:
                return variable in str(error)
        return False

    with wb.serve(llm) as server:
        url = server.base_url + "/models"
        data_url = "data:image/png;base64," + base64.b64encode(SCENE.read_bytes()).decode()
        calls = {
            "WORKBENCH_MAX_FILE_BYTES": lambda: wb.load_image(SCENE),
            "WORKBENCH_MAX_PIXELS": lambda: wb.load_image(SCENE),
            "WORKBENCH_MAX_DOWNLOAD_BYTES": lambda: wb.load_image(data_url),
            "WORKBENCH_MAX_DOWNLOAD_SECONDS": lambda: wb.load_image(url),
            "WORKBENCH_MAX_FRAMES": lambda: wb.load_video(CLIP),
            "WORKBENCH_MAX_SOURCE_FRAMES": lambda: wb.load_video(CLIP),
            "WORKBENCH_MAX_VIDEO_BYTES": lambda: wb.load_video(CLIP),
        }
        found = {variable: refusal(variable, call) for variable, call in calls.items()}
    with (
        mock.patch.dict(os.environ, WORKBENCH_API_KEY="not valid"),
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        main(["serve", str(INPUTS), "--port", "0"])  # no model is there, so no server can start
    return found | {"WORKBENCH_API_KEY": "api_key" in errors.getvalue()}


PROGRAMS = {program.__name__: program for program in (answers, inspection, routes, environment_variables)}


def sweep(llm, out):
    """A dataset with a box, a word, a video and a missing file, sampled and captured."""
    with contextlib.chdir(INPUTS):  # so that the run holds no path of the machine that saved it
        return llm.sweep(
            dataset="rows.csv",
            temperature=[0, 0.7],
            seed=3,
            logprobs=2,
            max_tokens=30,
            capture=[wb.capture("resid_post", 1, "last"), wb.capture("mlp_out", 0, "picture", pool="mean")],
            out=out,
            use_tqdm=False,
        )


def read_cell(cell):
    names = ("question", "media", "expected", "expected_box", "columns", "error", "scores", "settings")
    found = {name: getattr(cell, name) for name in names} | _answer(cell)
    if cell.error is None:
        found["logprob"] = cell.outputs[0].cumulative_logprob
        found["drawn"] = cell.draw().size
        found["captured"] = {
            name: {"shape": list(tensor.shape), "norm": tensor.norm().item()}
            for name, tensor in cell.captured.items()
        }
    return found


def read_run(folder):
    run = wb.load_run(folder)
    return {
        "axes": run.axes,
        "notes": len(run.notes),
        "provenance": run.provenance,
        "table": json.loads(run.df.to_json(orient="columns")),
        "cells": [read_cell(cell) | {"timings": cell.timings} for cell in run],
    }
