"""4-bit checkpoints in the GPTQ and AWQ file layouts, each with a float32 twin that transformers can load."""

import json
import re
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

DECODER = r"layers\.\d+\..*_proj\.weight"
# Nine groups of neurons, and heads of 64, so that two ranks or four can share neither evenly by group.
SIZES = {"hidden_size": 384, "intermediate_size": 1152, "num_attention_heads": 6, "num_key_value_heads": 2}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def quantize(source, folder, method, *, group=128, act_order=None, which=DECODER, **config):
    """Round `source`'s matrices to four bits, and return the new folder and its twin.

    With `act_order="shared"`, projections of equal input width scatter their groups alike, as siblings do in
    real files. With "own", each does so in its own way, and k_proj not at all.
    """
    weights = {name: t for file in source.glob("*.safetensors") for name, t in load_file(file).items()}
    offset = int(method == "gptq" and config.get("checkpoint_format") != "gptq_v2")
    packed, plain = {}, {}
    for seed, (name, weight) in enumerate(sorted(weights.items())):
        if not re.search(which, name):
            packed[name], plain[name] = weight.half(), weight.half().float()
            continue
        matrix, stem = weight.float().numpy().T, name.removesuffix("weight")
        g_idx = np.arange(len(matrix)) // (len(matrix) if group == -1 else group)
        if act_order == "shared" or (act_order == "own" and "k_proj" not in name):
            g_idx = np.random.default_rng(seed * (act_order == "own")).permutation(g_idx)
        members = [matrix[g_idx == index] for index in range(g_idx.max() + 1)]
        low, high = (np.stack([extreme(rows, axis=0) for rows in members]) for extreme in (np.min, np.max))
        scales = ((high - low) / 15).astype(np.float16)
        zeros = np.clip(np.round(-low / scales), offset, 15)
        codes = np.clip(np.round(matrix / scales[g_idx] + zeros[g_idx]), 0, 15)
        plain[name] = torch.from_numpy(((codes - zeros[g_idx]) * scales[g_idx]).T).float()
        packed[stem + "scales"] = torch.from_numpy(scales)
        if method == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            packed[stem + "qweight"], packed[stem + "qzeros"] = _words(codes, order), _words(zeros, order)
            continue
        packed[stem + "qweight"], packed[stem + "qzeros"] = _words(codes.T).T, _words(zeros - offset)
        packed[stem + "g_idx"] = torch.from_numpy(g_idx).int()
        packed.setdefault(stem + "bias", torch.zeros(len(weight), dtype=torch.float16))

    twin = folder.with_name(folder.name + "-twin")
    for target, tensors in (folder, packed), (twin, plain):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, target / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": method, "bits": 4, "group_size": group}
    settings |= {"version": "gemm", "zero_point": True} if method == "awq" else {"desc_act": bool(act_order)}
    edit_config(folder, torch_dtype="float16", quantization_config=settings | config)
    return folder, twin


def _words(values, order=range(8)):
    """Each run of eight along the last axis as one int32, with values[order[0]] lowest."""
    words = sum(values[:, index::8].astype(np.uint32) << 4 * nibble for nibble, index in enumerate(order))
    return torch.from_numpy(words.view(np.int32))
