"""Compiles for an H100 on a machine with no GPU, through JAX's CUDA plugin.

`make extras` installs the plugin in a directory of its own: on the import path, it would make every
JAX process on such a machine log an error. A process that compiles must call `load_h100` first.
"""

import mmap
import os
import sys
from pathlib import Path
from typing import Any

PLUGIN_DIRECTORY = Path(sys.prefix, "cuda")
_DEVICE_NAME = b'device_description_str: "NVIDIA H100 80GB HBM3"'
# They affect only the machine code, which nothing runs or counts.
_FAST_FLAGS = "--xla_gpu_disable_gpuasm_optimizations --xla_llvm_disable_expensive_passes"


def load_h100() -> Any:
    """Returns a compile-only H100, and makes `jax.default_backend` report a GPU from now on.

    Arrays stay on the CPU. JAX must not be imported yet.
    """
    library_path = PLUGIN_DIRECTORY / "jax_plugins/xla_cuda13/xla_cuda_plugin.so"
    if not library_path.exists():
        raise FileNotFoundError(f"{library_path}: no CUDA plugin; run `make extras`")
    sys.path.append(str(PLUGIN_DIRECTORY))
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # it cannot load a program with no device
    os.environ["XLA_FLAGS"] = (
        f"--xla_gpu_cuda_data_dir={PLUGIN_DIRECTORY}/nvidia/cu13 {_FAST_FLAGS}"
    )
    import jax
    from jax.experimental import topologies

    topology = topologies.get_topology_desc(
        platform="cuda", topology="1x1x1", target_config=_read_target_config(library_path)
    )
    jax.default_backend = lambda: "gpu"  # the product chooses its tuning by this
    return topology.devices[0]


def to_abstract(tree: Any) -> Any:
    """Replaces each array of a pytree by its shape and dtype, which any device can compile for."""
    import jax

    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), tree)


def _read_target_config(library_path: Path) -> str:
    """Returns XLA's description of the H100, a text proto that the plugin has as a C string."""
    with (
        library_path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):
        name_offset = library.find(_DEVICE_NAME)
        start = library.rfind(b"gpu_device_info {", 0, name_offset)
        return library[start : library.find(b"\0", name_offset)].decode()
