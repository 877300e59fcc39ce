"""Saves results of tracing between runs. JAX's own cache saves only the compilation after it.

A traced program depends on all code that ran during tracing. An entry's key therefore covers the
source of this whole package, the libraries' versions, JAX's settings and the hardware. It cannot
cover what a plugin does, so the cache must stay disabled in a process that loads one.

Entries are stored in JAX's compilation cache directory, which is trusted with executable code
already, and never in a model directory.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import flax
import jax
import jaxlib
import msgspec
import numpy as np
from jax._src.config import enable_compilation_cache
from jax.experimental import serialize_executable
from numpy._core._multiarray_umath import __cpu_features__

from vgmt_jax import storage
from vgmt_jax.paths import as_path
from vgmt_jax.runtime import COMPILER_OPTIONS

_PACKAGE_DIRECTORY = Path(__file__).parent
_ENVIRONMENT_PREFIXES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "FLAX_")
_DIGEST_SIZE = hashlib.sha256().digest_size


class _Cache(NamedTuple):
    directory: Path
    source_digest: str
    executables: dict[Path, jax.stages.Compiled]  # those that this process has loaded


_cache: _Cache | None = None


@contextlib.contextmanager
def enable_trace_cache() -> Iterator[None]:
    """Enables the cache for all threads within the block, if JAX's compilation cache is enabled."""
    global _cache
    directory = jax.config.values["jax_compilation_cache_dir"]
    if directory and jax.config.values["jax_enable_compilation_cache"]:
        _cache = _Cache(as_path(directory) / "traced", _hash_source(), {})
    try:
        yield
    finally:
        _cache = None


def load_or_compute[T](key: object, compute: Callable[[], T]) -> T:
    """Returns `compute()`, which must be picklable and depend on no value but those in `key`."""
    if _cache is None:
        return compute()
    path = _get_entry_path(_cache, key)
    value = _read_entry(path)
    if value is None:
        value = compute()
        _write_entry(_cache, path, value)
    return value


def call_saved_executable(key: object, function: Any, static_argument: object, *args: Any) -> Any:
    """Returns `function(static_argument, *args)`, without tracing it if an earlier run did.

    Args:
        key: Identifies `function` and `static_argument`. It must be encodable as JSON.
        function: A function that is jitted with `COMPILER_OPTIONS` and a static first argument.
        static_argument: That argument.
        *args: Pytrees of arrays. The first array's device runs the function.
    """
    if _cache is None:
        return function(static_argument, *args)
    leaves, structure = jax.tree.flatten(args)
    device = leaves[0].device
    signature = [(leaf.shape, str(leaf.dtype)) for leaf in leaves]
    path = _get_entry_path(_cache, (key, str(structure), signature, device.id))
    if path not in _cache.executables:
        serialized = _read_entry(path)
        if serialized is None:
            executable = _compile_anew(
                functools.partial(function.__wrapped__, static_argument), args
            )
            _write_entry(_cache, path, serialize_executable.serialize(executable))
        else:
            payload, in_tree, out_tree = serialized
            executable = serialize_executable.deserialize_and_load(
                payload, in_tree, out_tree, execution_devices=[device]
            )
        _cache.executables[path] = executable
    return _cache.executables[path](*args)


def _compile_anew(function: Callable[..., Any], args: tuple[Any, ...]) -> jax.stages.Compiled:
    """Bypasses JAX's caches: a CPU executable that they loaded is serialized without its code."""
    with enable_compilation_cache(False):
        return jax.jit(function, compiler_options=COMPILER_OPTIONS).lower(*args).compile()


def _hash_source() -> str:
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        digest.update(f"{path.relative_to(_PACKAGE_DIRECTORY)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def _get_entry_path(cache: _Cache, key: object) -> Path:
    device = jax.local_devices()[0]
    context = [
        cache.source_digest,
        [sys.version, *(library.__version__ for library in (flax, jax, jaxlib, np))],
        [device.client.platform_version, device.device_kind, __cpu_features__],
        {name: str(value) for name, value in jax.config.values.items()},
        {name: os.environ[name] for name in os.environ if name.startswith(_ENVIRONMENT_PREFIXES)},
    ]
    encoded = msgspec.json.encode([context, key], order="sorted")
    return cache.directory / hashlib.sha256(encoded).hexdigest()


def _read_entry(path: Path) -> Any:
    """Returns None if the entry is missing or corrupt."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, payload = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    return pickle.loads(payload) if hashlib.sha256(payload).digest() == digest else None


def _write_entry(cache: _Cache, path: Path, value: object) -> None:
    """Writes nothing if the directory is unwritable, or the source changed during this run."""
    payload = pickle.dumps(value)
    with contextlib.suppress(OSError):
        if _hash_source() == cache.source_digest:
            path.parent.mkdir(parents=True, exist_ok=True)
            storage.write_atomically(path, hashlib.sha256(payload).digest() + payload)
