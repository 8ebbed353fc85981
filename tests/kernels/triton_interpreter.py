"""Run the cases in Triton's interpreter, watching every load and store, and print the failures as JSON.

Start it with TRITON_INTERPRET=1, which must be set before Triton is first imported.
"""

import json
import sys
import traceback
from collections import defaultdict
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder

from tests.kernels.triton_cases import interpreter_cases, run_case, wants_invariance
from tests.kernels.triton_launches import card
from workbench_kernels import select_ops
from workbench_kernels.triton import launch

_run = launch.run
# These update a recurrent state, so a program may write what it alone has read.
IN_PLACE = {"conv_kernel", "delta_scan_kernel", "delta_chunk_kernel"}


def watched_run(kernel, grid, *args, **options):
    """The interpreter runs programs in turn on host memory, so stray accesses and races would go unseen."""
    storages = [arg.untyped_storage() for arg in args if isinstance(arg, torch.Tensor)]
    bounds = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
    read, written, stores = set(), set(), []
    visits = defaultdict(lambda: defaultdict(list))  # buffer -> program -> addresses

    def watch(method, touched, mask_index):
        original = getattr(InterpreterBuilder, method)

        def access(self, *operands, **keywords):
            addresses = operands[0].data[operands[mask_index].data.astype(bool)]
            if addresses.size:
                low, high = int(addresses.min()), int(addresses.max())
                inside = [(start, stop) for start, stop in bounds if start <= low and high < stop]
                assert inside, "an access outside every argument"
                touched.update(inside)
                visits[inside[0]][self.grid_idx].append(addresses)
                if touched is written:
                    stores.append(addresses)
            return original(self, *operands, **keywords)

        return mock.patch.object(InterpreterBuilder, method, access)

    with watch("create_masked_load", read, 1), watch("create_masked_store", written, 2):
        _run(kernel, grid, *args, **options)
    if 0 not in grid:
        addresses = np.sort(np.concatenate(stores))
        assert np.diff(addresses).all(), "an element has two writers"
        assert read and (kernel.__name__ in IN_PLACE or not read & written), "a launch reads what it writes"
        for buffer in read & written:
            shares = np.concatenate([np.unique(np.concatenate(own)) for own in visits[buffer].values()])
            assert len(np.unique(shares)) == len(shares), "two programs share an element of a state"


def plain_matmul(a, b, dtype):
    """The interpreter's `dot` is NumPy's. Its BLAS may round a row by its place in the tile."""
    return np.einsum("...mk,...kn->...mn", a.astype(dtype), b.astype(dtype))


def main(dtype_name):
    device, dtype = torch.device("cpu"), getattr(torch, dtype_name)
    failures = {}
    for capability, name in interpreter_cases(dtype_name):
        with card(capability):
            ops = select_ops(
                device, dtype, "triton", self_check=False, batch_invariant=wants_invariance(name)
            )
        try:
            matmul = plain_matmul if wants_invariance(name) else np.matmul
            with mock.patch.object(launch, "run", watched_run), mock.patch.object(np, "matmul", matmul):
                run_case(name, ops, device, dtype)
            failures[f"{capability}-{name}"] = None
        except Exception:
            failures[f"{capability}-{name}"] = traceback.format_exc()
    print(json.dumps(failures))


if __name__ == "__main__":
    main(sys.argv[1])
