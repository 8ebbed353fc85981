"""What lets the engine's own modules run under autograd in little memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from workbench_kernels import Ops, select_ops
from workbench_kernels.fp8 import Fp8Matrix
from workbench_kernels.int4 import Int4Matrix
from workbench_kernels.integer import IntegerMatrix

Matrix = Tensor | Int4Matrix | Fp8Matrix | IntegerMatrix

# Weights are widened to float32 this many at a time, and never kept.
PANEL_WEIGHTS = 1 << 22


def differentiable_ops(engine_ops: Ops, device: torch.device, dtype: torch.dtype) -> Ops:
    """The plain torch ops, for float32 activations and weights of any stored dtype.

    An engine that computes in float32 on a CPU lends its products, which need no widened weights.
    """
    plain = select_ops(device, torch.float32, "reference")

    def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return plain.layer_norm(x, weight.float(), bias.float(), eps)

    def product(name: str) -> Callable[..., Tensor]:
        lent = dtype == torch.float32 and engine_ops.choices[name].backend == "cpu"
        return partial(_linear, getattr(engine_ops, name) if lent else None)

    return replace(
        plain,
        layer_norm=layer_norm,
        linear=product("linear"),
        linear_int4=product("linear_int4"),
        linear_fp8=partial(_linear, None),
        linear_integer=product("linear_integer"),
        grouped_linear=_grouped_linear,
        grouped_linear_integer=_grouped_linear,
        grouped_linear_fp8=_grouped_linear,
    )


def _grouped_linear(x: Tensor, weight: Tensor | Fp8Matrix | IntegerMatrix, experts: Tensor) -> Tensor:
    chosen, order = experts.flatten().sort(stable=True)
    used, counts = chosen.unique_consecutive(return_counts=True)
    inputs = x[order // (len(chosen) // len(x))].split(counts.tolist())
    outputs = [_linear(None, rows, weight[expert], None) for expert, rows in zip(used.tolist(), inputs)]
    return torch.cat(outputs)[order.argsort()]


def _linear(
    kernel: Callable[..., Tensor] | None,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    out = _Product.apply(x, weight, kernel)
    return out if bias is None else out + bias


class _Product(torch.autograd.Function):
    """x @ weight.T. Autograd's own product would keep a float32 copy of the weight for the way back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Matrix, kernel: Callable[..., Tensor] | None) -> Tensor:
        ctx.weight = weight
        if kernel is not None:
            return kernel(x.detach().contiguous(), weight, None)
        out = x.new_empty(len(x), weight.shape[0])
        for rows, panel in _panels(weight):
            out[:, rows] = x @ panel.T
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = gradient.new_zeros(len(gradient), ctx.weight.shape[1])
        for rows, panel in _panels(ctx.weight):
            total.addmm_(gradient[:, rows], panel)
        return total, None, None


def _panels(weight: Matrix) -> Iterator[tuple[slice, Tensor]]:
    outputs, inputs = weight.shape
    height = max(1, PANEL_WEIGHTS // inputs)
    for start in range(0, outputs, height):
        rows = slice(start, start + height)
        if isinstance(weight, Tensor):
            yield rows, weight[rows].float()
        elif isinstance(weight, Int4Matrix):
            yield rows, weight[rows].dequantize()
        else:
            yield rows, weight.dequantize(rows)


class Watch(torch.autograd.Function):
    """A copy of x, whose gradient is handed to `receive`.

    `anchor` is the one tensor that requires a gradient. So all that precedes the first Watch is a constant.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
        ctx.receive = receive
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.receive(gradient)
        return gradient, None, None


def recomputed(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call it, keeping only its arguments. The backward pass calls it again."""
    # An early stop is an exception, which a Tapper would take for a failed edit.
    with set_checkpoint_early_stop(False):
        return checkpoint(partial(function, **options), *args, use_reentrant=False)


@contextmanager
def recomputing_layers(model: nn.Module, before: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, each layer of the model is `recomputed`. `before` is called whenever one starts.

    Only the engine's thread may use this, since it alone runs the model.
    """

    def run(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        before()
        return forward(*args, **options)

    layers = set(_layers(model))
    try:
        for layer in layers:
            vars(layer)["forward"] = partial(recomputed, partial(run, layer.forward))
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _layers(child)
