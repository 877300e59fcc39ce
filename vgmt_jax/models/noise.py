"""Random numbers from an integer hash of (seed, step, sequence, stream name, element index).

On a CPU this costs a fraction of `jax.random`. Each sequence has its own key, so its dropout and
masking do not depend on the device that computes it.
"""

import dataclasses
import math
import zlib
from collections.abc import Sequence
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.linen.module import _context as flax_context

from vgmt_jax.settings import Fraction, Settings

_GOLDEN_RATIO_INCREMENT = np.uint32(0x9E3779B9)  # 2**32 / phi, which spreads consecutive integers


class DropoutRates(Settings, frozen=True):
    """The probability of dropping an element, for each `kind` of `dropout`."""

    hidden: Fraction = 0.0  # on embeddings, and on each sublayer's output
    attention: Fraction = 0.0  # on attention weights
    regions: Fraction = 0.0  # on projected visual features


@struct.dataclass
class TrainingRng:
    """The random state of one training step. Models take None instead to be deterministic.

    Each sampling method takes a `stream_name`, which selects an independent stream, and a `shape`,
    whose first axis is the batch.

    Attributes:
        keys: uint32, [batch].
        rates: The rates that `dropout` applies.
        rematerialize: Whether the backward pass recomputes each layer's activations.
        stream_ids: Set by `reserve_streams`.
    """

    keys: jax.Array
    rates: DropoutRates = struct.field(pytree_node=False, default=DropoutRates())
    rematerialize: bool = struct.field(pytree_node=False, default=False)
    stream_ids: dict[str, jax.typing.ArrayLike] | None = None

    @classmethod
    def for_examples(
        cls, seed: jax.Array | int, step: jax.Array | int, batch_indices: jax.Array
    ) -> Self:
        """Returns the state for the sequences at `batch_indices` [batch] of the global batch."""
        seed_key = _hash_uint32(jnp.uint32(seed) + _GOLDEN_RATIO_INCREMENT)
        step_key = _hash_uint32(seed_key + jnp.uint32(step))
        offsets = _GOLDEN_RATIO_INCREMENT * batch_indices.astype(jnp.uint32)
        return cls(_hash_uint32(step_key + offsets))

    def reserve_streams(self, path: tuple[str, ...], stream_names: Sequence[str]) -> Self:
        """Returns the state for one draw from each of a module's streams, outside of its parent.

        The streams are then data, so one trace of a layer serves the layers at all paths.

        Args:
            path: The module's path.
            stream_names: The names of all of its streams, relative to `path`.
        """
        stream_ids: dict[str, jax.typing.ArrayLike] = {
            name: _draw_stream_id("/".join((*path, name))) for name in stream_names
        }
        return dataclasses.replace(self, stream_ids=stream_ids)

    def bits(self, stream_name: str, shape: tuple[int, ...]) -> jax.Array:
        """Samples uniform uint32 values.

        Inside a Flax module, each further draw from one stream is independent of the earlier ones.
        Outside, the result is a pure function of the arguments.
        """
        if self.stream_ids is None:
            keys = self.keys ^ _draw_stream_id(stream_name)
        else:
            keys = self.keys ^ self.stream_ids[stream_name]
        keys = keys.reshape(-1, *[1] * (len(shape) - 1))
        element_indices = jnp.arange(math.prod(shape[1:]), dtype=jnp.uint32).reshape(shape[1:])
        return _hash_uint32(keys + _GOLDEN_RATIO_INCREMENT * element_indices)

    def uniform(self, stream_name: str, shape: tuple[int, ...]) -> jax.Array:
        """Samples uniform floats strictly between 0 and 1."""
        return ((self.bits(stream_name, shape) >> 9) + 0.5) / 2**23

    def normal(self, stream_name: str, shape: tuple[int, ...]) -> jax.Array:
        """Samples from the standard normal distribution."""
        return math.sqrt(2) * jax.lax.erf_inv(2 * self.uniform(stream_name, shape) - 1)

    def integers(
        self, stream_name: str, shape: tuple[int, ...], limit: jax.Array | int
    ) -> jax.Array:
        """Samples uniform int32 values from 0 to `limit - 1`."""
        return (self.bits(stream_name, shape) % jnp.uint32(limit)).astype(jnp.int32)


def dropout(
    x: jax.Array,
    rng: TrainingRng | None,
    path: tuple[str, ...],
    kind: Literal["hidden", "attention", "regions"] = "hidden",
) -> jax.Array:
    """Applies inverted dropout. Each call in one `apply` or `bind` has its own mask.

    Args:
        x: [batch, ...]
        rng: With None, `x` is returned unchanged.
        path: The calling module's `self.path`, which names the random stream.
        kind: The field of `DropoutRates` that gives the rate.
    """
    rate = 0.0 if rng is None else getattr(rng.rates, kind)
    if rng is None or not rate:
        return x
    keep_mask = rng.bits("/".join((*path, kind)), x.shape) >= jnp.uint32(rate * 2**32)
    return jnp.where(keep_mask, (x * jnp.float32(1 / (1 - rate))).astype(jnp.result_type(x)), 0)


def _draw_stream_id(stream_name: str) -> np.uint32:
    draw_index = _count_draw(stream_name)
    if draw_index:
        stream_name = f"{stream_name}#{draw_index}"
    return np.uint32(zlib.crc32(stream_name.encode()))


def _count_draw(stream_name: str) -> int:
    """Returns the number of earlier draws from the stream in this `apply` or `bind`, and adds one.

    The count is kept beside those of `make_rng`, so a new `apply` repeats the same draws. It is the
    outermost module's, because `nn.remat` gives the module that it wraps a root scope of its own.
    """
    for module in flax_context.module_stack:
        if module is not None and module.scope is not None:
            counters, key = module.scope.root.rng_counters, f"noise/{stream_name}"
            counters[key] = counters.get(key, 0) + 1
            return counters[key] - 1
    return 0


def _hash_uint32(x: jax.Array) -> jax.Array:
    """Applies two rounds of xor-shift and multiply, with MurmurHash3's finalizer constants."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
