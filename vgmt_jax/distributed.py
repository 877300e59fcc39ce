"""Coordinates the processes of one run. Until `initialize` is called, there is one process.

Every process runs the same program, and must call these functions in the same order.
"""

import collections
import os
import pickle
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# Not JAX's values: a `Translator` in a caller's distributed program must wait for no other process.
process_index = 0
process_count = 1

_BROADCAST_BLOCK_BYTES = 2**16  # payloads are padded, since each new size compiles a collective


def initialize(coordinator: str, num_processes: int | None, process_id: int | None) -> None:
    """Connects the processes of a run.

    Args:
        coordinator: The `host:port` of process 0, or `auto`, with which JAX detects all three
            arguments from the TPU slice or the cluster's scheduler.
        num_processes: The number of processes.
        process_id: This process's index, from 0.
    """
    global process_index, process_count
    jax.config.update("jax_enable_preemption_service", False)  # the training loop handles SIGTERM
    if coordinator == "auto":
        jax.distributed.initialize(local_device_ids=_select_local_gpus())
    else:
        jax.distributed.initialize(
            coordinator, num_processes, process_id, cluster_detection_method="deactivate"
        )
    process_index, process_count = jax.process_index(), jax.process_count()
    # Opens the connections while the processes are in step: later, one may be minutes behind.
    all_gather_object(None)


def _select_local_gpus() -> list[int] | None:
    """Returns this process's `local_device_ids` under Slurm or Open MPI.

    JAX's default is the one GPU at the process's local rank. That leaves GPUs idle if a node has
    fewer tasks than GPUs, and does not exist if each task sees only the GPUs bound to it.

    Returns:
        Indices of visible GPUs; an empty list for all of them; or None for JAX's default.
    """
    local_rank_and_count = _get_local_rank_and_count()
    if local_rank_and_count is None or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    local_rank, task_count = local_rank_and_count
    if task_count == 1:
        return []
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    if not visible_gpus:
        return None
    gpu_count = len(visible_gpus.split(","))
    is_bound_per_task = (
        gpu_count < max(task_count, int(os.environ.get("SLURM_GPUS_ON_NODE", 0)))
        # Under mpirun, this describes the Slurm task that started all of the node's processes.
        or (
            "OMPI_COMM_WORLD_LOCAL_SIZE" not in os.environ
            and os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == str(gpu_count)
        )
    )
    if is_bound_per_task:
        return []
    gpus_per_task = gpu_count // task_count
    return list(range(local_rank * gpus_per_task, (local_rank + 1) * gpus_per_task))


def _get_local_rank_and_count() -> tuple[int, int] | None:
    """Returns this task's rank on its node and the node's task count, if a scheduler sets them."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:  # first, as in JAX: mpirun may run under Slurm
        local_rank = int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"])
        return local_rank, int(os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_STEP_TASKS_PER_NODE" not in os.environ:
        return None
    task_counts = []
    for group in os.environ["SLURM_STEP_TASKS_PER_NODE"].split(","):  # `2(x3),1` is 2, 2, 2, 1
        task_count, _, node_count = group.removesuffix(")").partition("(x")
        task_counts.extend([int(task_count)] * int(node_count or 1))
    return int(os.environ["SLURM_LOCALID"]), task_counts[int(os.environ["SLURM_NODEID"])]


def is_main_process() -> bool:
    """Whether this is process 0, the only one that writes files."""
    return process_index == 0


def run_on_main_process[T](function: Callable[[], T]) -> T:
    """Calls `function` on the main process, and returns its picklable result on every process."""
    if process_count == 1:
        return function()
    payload = _serialize(function() if is_main_process() else None)
    num_blocks = np.int32(len(payload) // _BROADCAST_BLOCK_BYTES + 1)
    size = int(multihost_utils.broadcast_one_to_all(num_blocks)) * _BROADCAST_BLOCK_BYTES
    padded = np.pad(payload, (0, size - len(payload)))
    return pickle.loads(multihost_utils.broadcast_one_to_all(padded).astype(np.uint8).tobytes())


def all_gather_object[T](value: T) -> list[T]:
    """Returns every process's picklable `value`, in process order."""
    if process_count == 1:
        return [value]
    payload = _serialize(value)
    max_size = int(multihost_utils.process_allgather(np.int32(len(payload))).max())
    padded = np.pad(payload, (0, 2 ** max_size.bit_length() - len(payload)))
    return [pickle.loads(array.tobytes()) for array in multihost_utils.process_allgather(padded)]


class DelayedMax:
    """A maximum over the processes that is read `lag` calls late, so that no process blocks."""

    def __init__(self, lag: int) -> None:
        self._lag = lag
        self._pending: collections.deque[jax.Array] = collections.deque()
        mesh = Mesh(np.array(jax.devices()), ("all",))
        self._sharding = NamedSharding(mesh, PartitionSpec("all"))
        self._reduce_max = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def __call__(self, value: int) -> int:
        """Returns the maximum of the values passed `lag` calls ago, or 0 in the first `lag` calls.

        With one process, returns `value` without delay.
        """
        if process_count == 1:
            return value
        local_values = np.full(jax.local_device_count(), value, np.int32)
        values = jax.make_array_from_process_local_data(self._sharding, local_values)
        self._pending.append(self._reduce_max(values))
        if len(self._pending) <= self._lag:
            return 0
        return int(self._pending.popleft())


def _serialize(value: object) -> np.ndarray:
    """Pickles pass only between the processes of this run, never through a file."""
    return np.frombuffer(pickle.dumps(value), np.uint8)
