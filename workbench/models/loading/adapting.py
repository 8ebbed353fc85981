"""Put a LoRA into a model: merged where the weights are float32, and otherwise beside them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import nn

from workbench.layers.linear import Linear, Projection
from workbench.layers.low_rank import LowRankUpdate
from workbench.models.loading.adapter import Lora, LowRank, Merged
from workbench.models.loading.weights import Stored


def take_apart(
    model: nn.Module, stored: Mapping[str, Stored], dtype: torch.dtype
) -> tuple[dict[str, Stored], dict[str, LowRank]]:
    """The tensors to load into matrices of `dtype`, and the updates that would be lost in them, by stem."""
    plain, apart = dict(stored), {}
    for path, module in model.named_modules():
        if isinstance(module, Projection) and not (type(module) is Linear and dtype == torch.float32):
            for stem, _, _ in module.stems(path):
                for name in plain.keys() & {f"{stem}.weight", f"{stem}.qweight"}:
                    if isinstance(merged := plain[name].read, Merged):
                        plain[name], apart[stem] = replace(plain[name], read=merged.base.read), merged.update
    return plain, apart


def attach_updates(model: nn.Module, lora: Lora, updates: Mapping[str, LowRank]) -> None:
    """Call it once the weights are loaded, since they say which inputs a 4-bit projection reads."""
    for path, module in list(model.named_modules()):
        if not isinstance(module, Projection):
            continue
        factors = {}
        for stem, part, _ in module.stems(path):
            if stem in updates:
                inputs = getattr(module, "stored_inputs", (module.inputs.total,))
                lora.check_shape(updates[stem], (part.total, *inputs))
                factors[stem] = updates[stem].factors()
        if factors:
            LowRankUpdate.of(module, path, factors).attach(module)


def adapt_transformers(
    model: nn.Module, lora: Lora, rename: Callable[[str], str], dtype: torch.dtype = torch.float32
) -> None:
    """Change transformers' own modules. `rename` gives the old and new names of a parameter one spelling.

    A changed parameter becomes a new one of `dtype`, so one that was tied to it stays as it was.
    """
    paths = {rename(name): name for name, _ in model.named_parameters(remove_duplicate=False)}
    for name in dict.fromkeys([*lora.replacements, *lora.updates]):
        if rename(name) not in paths:
            raise lora.misfit(name)
        path, _, attribute = paths[rename(name)].rpartition(".")
        module = model.get_submodule(path)
        weight = getattr(module, attribute).detach()
        if name in lora.replacements:
            weight = lora.replacements[name].read().to(weight.device, copy=True)
        if update := lora.updates.get(name):
            lora.check_shape(update, weight.shape)
            if dtype != torch.float32 and isinstance(module, nn.Linear):
                LowRankUpdate(*update.factors()).attach(module)
            else:
                weight = update.added_to(weight)
        setattr(module, attribute, nn.Parameter(weight.to(dtype), requires_grad=False))
