"""Data parallelism: every device of every host holds all the weights and a shard of the batch."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vgmt_jax.data.records import BATCH_AXIS, Batch
from vgmt_jax.runtime import get_training_compiler_options

type Mapper = Literal["shard_map", "pmap"]

_REPLICATED, _SHARDED = PartitionSpec(), PartitionSpec(BATCH_AXIS)


class DataParallel:
    """Maps per-device step functions over a mesh whose one axis is `BATCH_AXIS`.

    Args:
        devices: The devices of the mesh. Defaults to all devices of all processes.
        mapper: The JAX transformation that `jit` uses.
    """

    def __init__(self, devices: Sequence[Any] | None = None, mapper: Mapper = "shard_map") -> None:
        # Sorted by process, so that each process's shard of a batch is contiguous.
        devices = sorted(devices or jax.devices(), key=lambda device: device.process_index)
        self._mesh = Mesh(np.array(devices), (BATCH_AXIS,))
        self._mapper = mapper

    @property
    def keeps_arrays_on_devices(self) -> bool:
        """False for `pmap`, which transfers its replicated arguments in each call."""
        return self._mapper == "shard_map"

    def replicate(self, tree: Any) -> Any:
        """Copies a pytree, which must be identical on every process, to all devices."""
        if not self.keeps_arrays_on_devices:
            return tree
        return self._put_on_devices(tree, _REPLICATED)

    def shard_batch[T](self, batch: T) -> T:
        """Divides this process's shard of a batch, which is on the host, among its devices."""
        if self.keeps_arrays_on_devices:
            return self._put_on_devices(batch, _SHARDED)
        num_devices = len(self._mesh.local_devices)
        return jax.tree.map(lambda array: array.reshape(num_devices, -1, *array.shape[1:]), batch)

    def jit(
        self, step_fn: Callable[..., Any], *, donate: bool = False, num_constants: int = 0
    ) -> Any:
        """Turns a function of one device's shard of the batch into one of the global batch.

        Args:
            step_fn: Called as `step_fn(state, batch, *constants)`. It returns replicated values.
            donate: Whether a call may reuse the buffers of the state. Ignored with `pmap`.
            num_constants: The number of further arguments. Like the state, they are replicated.

        Returns:
            A compiled function, whose batch is a result of `shard_batch`.
        """
        specs = (_REPLICATED, _SHARDED, *[_REPLICATED] * num_constants)
        if self._mapper == "pmap":
            in_axes = tuple(0 if spec == _SHARDED else None for spec in specs)
            devices = list(self._mesh.devices)
            return jax.pmap(step_fn, BATCH_AXIS, in_axes=in_axes, out_axes=None, devices=devices)
        mapped = jax.shard_map(
            step_fn,
            mesh=self._mesh,
            in_specs=specs,
            out_specs=_REPLICATED,
            check_vma=False,  # sums over devices are explicit, not inferred
        )
        return jax.jit(
            mapped,
            in_shardings=tuple(NamedSharding(self._mesh, spec) for spec in specs),
            donate_argnums=(0,) if donate else (),
            compiler_options=get_training_compiler_options(),
        )

    def compile(self, step_fn: Callable[[Any, Batch], Any]) -> Callable[[Any, Batch], Any]:
        """Returns `jit(step_fn)` as a function of this process's shard of a batch, on the host."""
        mapped = self.jit(step_fn)
        return lambda state, batch: mapped(state, self.shard_batch(batch))

    def _put_on_devices(self, tree: Any, spec: PartitionSpec) -> Any:
        sharding = NamedSharding(self._mesh, spec)
        return jax.make_array_from_process_local_data(sharding, jax.device_get(tree))
