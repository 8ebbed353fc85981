"""Qwen2-VL's vision tower, and the parts of it that later generations share."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from workbench.layers.linear import Linear
from workbench.layers.norm import LayerNorm, RMSNorm
from workbench.layers.rotary import patch_angles
from workbench.layers.transfer import upload
from workbench.layers.vision import Angles, VisionPass, normalise, segments_of
from workbench.models.tower import MLP, Block, Norm, TowerSpec, VisionTower, joined
from workbench_kernels import Ops, Segments


class Merger(nn.Module):
    """Joins each square of neighbouring patches into one token. `norm` spans a patch or a whole square."""

    def __init__(self, spec: TowerSpec, norm: LayerNorm | RMSNorm) -> None:
        super().__init__()
        self.joined = spec.width * spec.merge**2
        self.ln_q = norm
        hidden = Linear(self.joined, self.joined, bias=True)
        self.mlp = nn.ModuleDict({"0": hidden, "2": Linear(self.joined, spec.out_width, bias=True)})

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        squares = self.ln_q(x.view(-1, len(self.ln_q.weight)), ops).view(-1, self.joined)
        return self.mlp["2"](ops.gelu(self.mlp["0"](squares, ops), False), ops)


class Qwen2VLTower(VisionTower):
    """Takes a picture at its own size, with rotary angles from each patch's row and column."""

    patch_bias = False

    def __init__(
        self,
        spec: TowerSpec,
        theta: float,
        mlp: Callable[[TowerSpec], nn.Module] = MLP,
        norm: Norm = LayerNorm,
    ) -> None:
        super().__init__(spec)
        self.theta = theta
        kernel = (3, spec.frames, spec.patch, spec.patch)
        self.patch_embed = nn.ModuleDict({"proj": Linear(kernel, spec.width, bias=self.patch_bias)})
        self.blocks = nn.ModuleList(Block(spec, mlp(spec), norm) for _ in range(spec.depth))
        self.merger = Merger(spec, norm(spec.width))

    def forward(self, clips: Sequence[Tensor], state: VisionPass) -> Tensor:
        x, steps = self.embed(clips, state)
        angles, segments = self.angles_and_segments(steps, x.device)
        for layer, block in enumerate(self.blocks):
            x = block(x, angles, segments, layer, state)
        return self.merger(x, state.ops)

    def patch_cells(self, rows: int, cols: int) -> np.ndarray:
        """The patches of one token are adjacent."""
        merge = self.spec.merge
        cells = super().patch_cells(rows, cols).reshape(rows // merge, merge, cols // merge, merge, 2)
        return cells.swapaxes(1, 2).reshape(-1, 2)

    def patchify(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """Normalised [patches, channel * time * y * x]. A still picture fills every time slot."""
        spec, (_, height, width, _) = self.spec, pixels.shape
        side = spec.patch * spec.merge
        x = normalise(pixels, spec.mean, spec.std, dtype)
        x = x.expand(spec.frames, -1, -1, -1) if len(x) == 1 else x
        x = x.view(
            -1, spec.frames, height // side, spec.merge, spec.patch, width // side, spec.merge, spec.patch, 3
        )
        return x.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3 * spec.frames * spec.patch**2)

    def embed(self, clips: Sequence[Tensor], state: VisionPass) -> tuple[Tensor, list[np.ndarray]]:
        """[patches, width], and for each time step of each clip the cells of its patches."""
        spec, steps = self.spec, []
        for frames, height, width, _ in (clip.shape for clip in clips):
            steps += [self.patch_cells(height // spec.patch, width // spec.patch)] * -(-frames // spec.frames)
        patches = joined([self.patchify(clip, state.dtype) for clip in clips])
        return self.patch_embed["proj"](patches, state.ops), steps

    def angles_and_segments(
        self, steps: Sequence[np.ndarray], device: torch.device
    ) -> tuple[Angles, Segments]:
        """The angles of those cells, and one segment a step."""
        cells = upload(np.concatenate(steps), np.int64, device)
        angles = patch_angles(cells, self.spec.width // self.spec.heads, self.theta)
        return angles, segments_of([len(step) for step in steps], device)
