import platform
import subprocess
import sys
import types

import jax
import pytest

from vgmt_jax import runtime

PROGRAM = """
import ctypes
from vgmt_jax import runtime

runtime.configure_allocator()
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
before = libc.sbrk(0)
for block in [libc.malloc(2**30) for _ in range(3)]:
    libc.free(ctypes.c_void_p(block))
print(round((libc.sbrk(0) - before) / 2**30))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these settings")
def test_configure_allocator_keeps_freed_gigabytes_in_the_heap():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "3\n"


@pytest.mark.parametrize(
    ("backend", "attributes", "expected"),
    [
        ("gpu", {"compute_capability": "7.0"}, False),
        ("gpu", {"compute_capability": "7.5"}, False),
        ("gpu", {"compute_capability": "8.0"}, True),
        ("gpu", {"compute_capability": "12.0"}, True),
        ("gpu", {"compute_capability": "gfx90a"}, True),
        ("tpu", {}, True),
    ],
)
def test_has_fast_bfloat16_follows_the_compute_capability(
    monkeypatch, backend, attributes, expected
):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(**attributes)])
    assert runtime.has_fast_bfloat16() == expected


@pytest.mark.parametrize(
    ("device_name", "platforms", "expected"),
    [("nvidia0", None, True), ("nvidia0", "cpu", False), ("nvidiactl", None, False)],
)
def test_has_unused_gpu_needs_a_device_and_no_request_for_the_cpu(
    monkeypatch, tmp_path, device_name, platforms, expected
):
    (tmp_path / device_name).touch()
    monkeypatch.setattr(runtime, "_DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(jax, "config", types.SimpleNamespace(jax_platforms=platforms))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert runtime.has_unused_gpu() == expected
