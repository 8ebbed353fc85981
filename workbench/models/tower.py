"""The base class of vision towers, and the transformer block that all of them are made of."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from workbench.layers.activation import activation
from workbench.layers.linear import Linear
from workbench.layers.norm import LayerNorm, RMSNorm
from workbench.layers.tapping import Tapper
from workbench.layers.transfer import upload
from workbench.layers.vision import Angles, VisionPass, attend_within, normalise
from workbench.layers.weights.shard_range import ShardRange
from workbench.prompt import Visual
from workbench_kernels import Ops, Segments

# Pictures, frames and tiles do not attend to one another. So small pictures share a pass of up to this size,
# and a long video is cut into such passes. A larger picture has a pass to itself.
_PATCHES_PER_PASS = 4096

Norm = Callable[[int], LayerNorm | RMSNorm]  # makes a norm of the given width


@dataclass(frozen=True)
class TowerSpec:
    depth: int
    width: int
    mlp_width: int
    out_width: int  # of a token, as the decoder takes it
    # Of the MLPs. Towers that differ only in this have equal shapes, so their runs can be compared.
    activation: str = field(compare=False)
    heads: int
    patch: int  # pixels a side
    merge: int  # patches a side of one token
    frames: int  # per time step
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def patches_per_step(self, visual: Visual) -> int:
        return (visual.pixels.shape[1] // self.patch) * (visual.pixels.shape[2] // self.patch)

    def frames_per_pass(self, visual: Visual) -> int:
        return max(1, _PATCHES_PER_PASS // self.patches_per_step(visual)) * self.frames

    def peak_values(self, visual: Visual) -> int:
        """Roughly how many activations a pass holds at once, which is inside an MLP."""
        steps = -(-min(len(visual.pixels), self.frames_per_pass(visual)) // self.frames)
        return steps * self.patches_per_step(visual) * (3 * self.width + 2 * self.mlp_width)


@dataclass(frozen=True)
class _Piece:
    """The frames or tiles of one visual that go through the tower in one pass."""

    owner: int  # the visual's place among those being encoded
    pixels: np.ndarray
    patches: np.ndarray  # their indices among the visual's patches
    tokens: int


class MLP(nn.Module):
    def __init__(self, spec: TowerSpec) -> None:
        super().__init__()
        self.activation = activation(spec.activation)
        neurons = ShardRange.aligned(spec.mlp_width)
        self.fc1 = Linear(spec.width, neurons, bias=True)
        self.fc2 = Linear(neurons, spec.width, bias=True)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return self.fc2(self.activation(self.fc1(x, ops), ops), ops)


class Block(nn.Module):
    def __init__(
        self, spec: TowerSpec, mlp: nn.Module, norm: Norm = LayerNorm, parts: Mapping[str, int] | None = None
    ) -> None:
        """`parts` names the query, key and value projections, where the checkpoint stores them apart."""
        super().__init__()
        self.heads = spec.heads
        self.norm1 = norm(spec.width)
        qkv = Linear(spec.width, parts or 3 * spec.width, bias=True)
        self.attn = nn.ModuleDict({"qkv": qkv, "proj": Linear(spec.width, spec.width, bias=True)})
        self.norm2 = norm(spec.width)
        self.mlp = mlp

    def forward(
        self, x: Tensor, angles: Angles | None, segments: Segments, layer: int, state: VisionPass
    ) -> Tensor:
        ops = state.ops
        qkv = self.attn["qkv"](self.norm1(x, ops), ops).unflatten(1, (3, self.heads, -1))
        x = x + self.attn["proj"](attend_within(qkv, angles, segments, layer, state), ops)
        del qkv  # so that it is not held during the MLP, where memory peaks
        return state.tap("vision.block", layer, x + self.mlp(self.norm2(x, ops), ops))


class VisionTower(nn.Module):
    # True where a token is not a square of patches, so that maps have to go through `token_map`.
    has_token_map = False

    def __init__(self, spec: TowerSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, clips: Sequence[Tensor], state: VisionPass) -> Tensor:
        """The clips' tokens, one clip after another, as [tokens, (1 + deepstack levels) * decoder width].

        Each clip is uint8 [frames or tiles, height, width, 3].
        """
        raise NotImplementedError

    def patch_cells(self, rows: int, cols: int) -> np.ndarray:
        """int64 [rows * cols, 2]: the row and column of each patch of a frame, in this tower's order."""
        return np.indices((rows, cols)).reshape(2, -1).T

    def patchify(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """uint8 [frames, height, width, 3] to normalised [patches, channel * y * x], row by row."""
        spec, cols = self.spec, pixels.shape[2] // self.spec.patch
        x = normalise(pixels, spec.mean, spec.std, dtype).view(-1, spec.patch, cols, spec.patch, 3)
        return x.permute(0, 2, 4, 1, 3).reshape(-1, 3 * spec.patch**2)

    def token_map(self, visual: Visual, ops: Ops, dtype: torch.dtype) -> Tensor | None:
        """float32 [tokens, rows, cols]: how much each token draws on each patch. A token's sum is 1."""
        return None

    def encode(
        self, visual: Visual, ops: Ops, dtype: torch.dtype, tapper: Tapper | None = None, media: int = 0
    ) -> Tensor:
        """One visual's features, with its taps carried out. `media` is its place in the prompt."""
        [features] = self._encode([visual], ops, dtype, tapper, media)
        if tapper is None:
            return features
        return tapper.apply("vision.out", 0, features, np.arange(len(features)), media)

    def encode_many(self, visuals: Sequence[Visual], ops: Ops, dtype: torch.dtype) -> list[Tensor]:
        """Each visual's features, in memory of its own. The host never waits for the device."""
        return self._encode(visuals, ops, dtype, None, 0)

    def _encode(
        self, visuals: Sequence[Visual], ops: Ops, dtype: torch.dtype, tapper: Tapper | None, media: int
    ) -> list[Tensor]:
        device = next(self.parameters()).device
        parts: list[list[Tensor]] = [[] for _ in visuals]
        for pieces in self._passes(visuals):
            clips = [upload(piece.pixels, np.uint8, device) for piece in pieces]
            patches = np.concatenate([piece.patches for piece in pieces])
            features = self(clips, VisionPass(ops, dtype, patches, tapper, media))
            for piece, part in zip(pieces, features.split([piece.tokens for piece in pieces])):
                parts[piece.owner].append(part)
        # `cat` copies even a single part, so a cached picture does not keep its neighbours' rows alive.
        return [torch.cat(own) for own in parts]

    def _passes(self, visuals: Sequence[Visual]) -> Iterator[list[_Piece]]:
        pieces: list[_Piece] = []
        size = 0
        for owner, visual in enumerate(visuals):
            for piece in self._pieces(owner, visual):
                if pieces and size + len(piece.patches) > _PATCHES_PER_PASS:
                    yield pieces
                    pieces, size = [], 0
                pieces.append(piece)
                size += len(piece.patches)
        if pieces:
            yield pieces

    def _pieces(self, owner: int, visual: Visual) -> Iterator[_Piece]:
        spec = self.spec
        per_step, at_once = spec.patches_per_step(visual), spec.frames_per_pass(visual)
        tokens_per_step = visual.num_tokens // -(-len(visual.pixels) // spec.frames)
        for start in range(0, len(visual.pixels), at_once):
            pixels = visual.pixels[start : start + at_once]
            steps = -(-len(pixels) // spec.frames)
            patches = np.arange(steps * per_step) + start // spec.frames * per_step
            yield _Piece(owner, pixels, patches, steps * tokens_per_step)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, without the copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
