"""Process-wide settings that make JAX and PyTorch faster. Only `vgmt` applies them by itself."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from pathlib import Path
from typing import Any

import platformdirs

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_DEVICE_DIRECTORY = Path("/dev")
# For `jax.jit`. By default XLA uses half of each AVX-512 register; other back ends ignore this.
COMPILER_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}

_GPU_TRAINING_OPTIONS = {
    # Triton's matmuls are autotuned for each shape, and store partial sums in float32.
    "xla_gpu_enable_triton_gemm": False,
    "xla_allow_excess_precision": False,  # it would store some bfloat16 arrays as float32
    "xla_disable_hlo_passes": "cublas-pad-for-gemms",  # it copies operands to pad a token count
}


def get_training_compiler_options() -> dict[str, Any]:
    """Returns the `compiler_options` of a training or validation step on the default back end."""
    import jax

    return _GPU_TRAINING_OPTIONS if jax.default_backend() == "gpu" else COMPILER_OPTIONS


def configure_process() -> None:
    """Applies the `vgmt` program's speed settings to this process.

    Compiled programs are then cached on disk between runs, freed memory is kept for reuse, and
    garbage collection is rarer. No result changes.
    """
    configure_allocator()
    configure_gc()
    enable_compilation_cache()


def configure_allocator() -> None:
    """Stops glibc from mapping each large temporary anew, which costs more than computing it."""
    if _IS_GLIBC:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)  # never trim: a large model frees gigabytes at each step
        mallopt(_M_ARENA_MAX, 1)


def release_free_memory() -> None:
    """Returns the heap's unused pages to the system, which `configure_allocator` never does.

    glibc cannot fit an aligned block into the hole that an equal one left, so a step's temporary
    buffer moves from time to time. Call this while that buffer is allocated, to keep its pages.
    """
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def configure_gc() -> None:
    """Makes garbage collection rare: importing and tracing create millions of lasting objects."""
    gc.set_threshold(200_000)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # PyTorch's compiler would report its objects as leaks
        gc.freeze()


def enable_compilation_cache() -> None:
    """Caches compiled programs in the user's cache directory, unless JAX already has a cache."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        directory = platformdirs.user_cache_path("vgmt_jax") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def has_fast_bfloat16() -> bool:
    """Returns whether matmuls are faster in bfloat16 than in float32 on the default device."""
    import jax
    from numpy._core._multiarray_umath import __cpu_features__

    if jax.default_backend() == "cpu":
        return __cpu_features__.get("AVX512BF16", False)
    # Only CUDA devices have a numeric capability. Below 8.0, as in a T4 or a V100, it is emulated.
    major_version = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return not major_version.isdecimal() or int(major_version) >= 8


def describe_devices() -> str:
    """Returns the number and the model of the devices that JAX uses, such as `4 x TPU v5`."""
    import jax

    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def has_unused_gpu() -> bool:
    """Returns whether JAX fell back to the CPU although the NVIDIA driver lists a GPU."""
    import jax

    are_gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    is_cpu_requested = jax.config.jax_platforms or are_gpus_hidden
    return (
        jax.default_backend() == "cpu"
        and not is_cpu_requested
        and any(_DEVICE_DIRECTORY.glob("nvidia[0-9]*"))
    )
