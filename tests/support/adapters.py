"""Adapters made and saved by the real PEFT, with random weights that move every answer."""

import copy
import warnings

import peft
import torch

from tests.support.oracle import Oracle


def adapted(base, folder=None, *, size=0.3, prepare=None, **config):
    """An oracle whose model is PEFT's, unmerged. With `folder`, the adapter is saved there."""
    oracle = copy.copy(base) if isinstance(base, Oracle) else Oracle(base)
    model = copy.deepcopy(oracle.model)
    with torch.random.fork_rng(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        if prepare:
            prepare(model)
        oracle.model = peft.get_peft_model(
            model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | config)
        ).eval()
        for name, parameter in oracle.model.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter += torch.randn_like(parameter) * (size if "lora_B" in name else 0.05)
        if folder:
            oracle.model.save_pretrained(folder)
    return oracle
