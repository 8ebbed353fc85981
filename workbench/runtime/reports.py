"""What `llm.plan` and `llm.explain` return."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from workbench.engine.graphs import DecodeGraphs
from workbench.prompt import Visual
from workbench.runtime.core import Runtime
from workbench.runtime.run import Run
from workbench.viz import html


@dataclass(frozen=True)
class PlannedMedia:
    kind: str
    source_size: tuple[int, int]  # width, height
    size: tuple[int, int]  # of a resized frame or a tile
    frames: int  # or tiles
    grid: tuple[int, ...]  # (rows, cols) of tokens, after the time steps for a video
    tokens: int

    @classmethod
    def of(cls, visual: Visual) -> PlannedMedia:
        frames, height, width, _ = visual.pixels.shape
        return cls(
            visual.kind, visual.source_size, (width, height), frames, visual.grid_shape, visual.num_tokens
        )


@dataclass(frozen=True)
class Plan:
    """What a request would cost. `size`, `grid` and `tokens` are those of the first picture or video."""

    media: tuple[PlannedMedia, ...]
    prompt_tokens: int
    max_model_len: int
    kv_bytes: int  # of the prompt
    vision_bytes: int  # an estimate of the tower's peak, beside the weights

    @classmethod
    def of(cls, run: Run) -> Plan:
        family, dtype = run.runtime.family, run.runtime.precision.compute
        visuals = [span.visual for span in run.prompt.spans]
        return cls(
            tuple(map(PlannedMedia.of, visuals)),
            len(run.prompt),
            run.runtime.capacity.context,
            len(run.prompt) * family.kv_bytes_per_token(dtype),
            max(family.tower_spec.peak_values(visual) for visual in visuals) * dtype.itemsize,
        )

    @property
    def size(self) -> tuple[int, int]:
        return self.media[0].size

    @property
    def grid(self) -> tuple[int, ...]:
        return self.media[0].grid

    @property
    def tokens(self) -> int:
        return self.media[0].tokens

    def __str__(self) -> str:
        lines = ["{}: {} becomes {} x {}, a grid of {}, {} tokens".format(*row) for row in self._rows()]
        return "\n".join([*lines, self._totals()])

    def _repr_html_(self) -> str:
        header = ["Media", "Original", "Frames or tiles", "Resized", "Token grid", "Tokens"]
        return html.fragment(html.table(header, self._rows()), self._totals())

    def _rows(self) -> list[list[Any]]:
        def by(sides: tuple[int, ...]) -> str:
            return "x".join(map(str, sides))

        return [[m.kind, by(m.source_size), m.frames, by(m.size), by(m.grid), m.tokens] for m in self.media]

    def _totals(self) -> str:
        return (
            f"{self.prompt_tokens:,} of {self.max_model_len:,} tokens. Memory: "
            f"{self.kv_bytes / 2**20:,.1f} MiB of KV cache, and "
            f"about {self.vision_bytes / 2**20:,.1f} MiB in the vision tower."
        )


class Explanation(str):
    """Text that shows itself without quotes."""

    def __repr__(self) -> str:
        return str(self)


def explain(runtime: Runtime) -> Explanation:
    facts = runtime.describe()
    method = facts["quantization"]
    packed = f"{8 if method in ('fp8', 'int8') else 4}-bit {method} and " if method else ""
    lines = [
        f"{facts['model']} on {facts['device']}: {runtime.weight_bytes / 2**20:,.0f} MiB of "
        f"{packed}{facts['weights']} weights, computing in {facts['dtype']}, "
        f"context {facts['max_model_len']:,}"
    ]
    if "adapter" in facts:
        merged = facts["weights"] == "float32" and not packed
        lines.append(f"Adapter: {facts['adapter']}, {'merged into' if merged else 'kept beside'} the weights")
    lines += runtime.family.notes()
    lines += [f"  {op:<17} {choice.backend:<11}{choice.reason}" for op, choice in runtime.ops.choices.items()]
    if len(shards := runtime.shards) > 1:
        shares = {
            "heads": [shard.heads.size for shard in shards],
            "KV heads": [shard.kv_heads.size for shard in shards],
            "neurons": [shard.neurons.size for shard in shards],
        }
        if runtime.family.spec.experts:
            shares["neurons of each expert"] = [shard.expert_neurons.size for shard in shards]
        division = ", ".join(f"{'+'.join(map(str, sizes))} {name}" for name, sizes in shares.items())
        lines.append(
            f"{len(shards)} ranks over {'NCCL' if runtime.device.type == 'cuda' else 'gloo'}: {division}"
        )
    if state_bytes := runtime.family.recurrent_bytes(runtime.precision.compute):
        lines.append(
            f"Recurrent state: {state_bytes / 2**20:,.1f} MiB a sequence, for at most "
            f"{runtime.capacity.most_running} at once, and {runtime.capacity.most_snapshots} snapshots"
        )
    lines.append(f"Batch invariance: {'on' if facts['batch_invariant'] else 'off'}")
    reason, graphs = runtime.why_no_graphs, None
    if reason is None and not runtime.engine.closed:
        graphs = runtime.engine.call(lambda runner: runner.graphs)
        reason = graphs.failure if graphs else None
    name = "Step replay" if runtime.device.type == "cpu" else "CUDA graphs"
    lines.append(f"{name}: off ({reason})" if reason else f"{name}: on, for decode steps that no tap covers")
    if isinstance(graphs, DecodeGraphs):
        lines += [
            f"  but not for batches of {size} ({why})" for size, why in dict(graphs.failed_sizes).items()
        ]
    return Explanation("\n".join(lines))
