"""Numba's cache of the CPU kernels mends itself."""

import pytest

numba = pytest.importorskip("numba")


def double(x):
    return 2 * x


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda _: b"", lambda _: b"some text", lambda data: data[:-40]])
def test_a_damaged_file_is_compiled_again_and_replaced(suffix, damage, tmp_path, monkeypatch):
    from workbench_kernels.cpu.target import compile_function

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    signature = numba.int64(numba.int64)
    compile_function(double, signature)
    [path] = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    for hits in 0, 1:
        compiled = compile_function(double, signature)
        assert (compiled.ctypes(21), compiled.cache_hits) == (42, hits)
