"""The training step as the loop calls it: a few arrays in, a few arrays out."""

import functools
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from vgmt_jax.models.base import Variables
from vgmt_jax.models.noise import DropoutRates
from vgmt_jax.runtime import release_free_memory
from vgmt_jax.training.batch_feed import ResidentData, StepInputs, gather_batch
from vgmt_jax.training.data_parallel import DataParallel
from vgmt_jax.training.metric_logger import StepMetrics
from vgmt_jax.training.step import (
    ComputeConfig,
    TrainState,
    Update,
    build_param_layout,
    count_tokens,
    create_train_state,
    train_step,
)

type DeviceState = list[jax.Array]  # the leaves of a merged `TrainState`

_MEMORY_RELEASE_SECONDS = 0.2  # a faster step has little temporary memory


class CompiledStep:
    """Runs `train_step` on all devices, on a state that `ParamLayout` has merged.

    Args:
        updates: The objectives and their optimizers.
        dropout: The dropout probabilities.
        compute_config: The precision, number of microbatches and rematerialization.
        data_parallel: The devices.
        variables: The model's variables, or their shapes.
        resident_data: The `BatchFeed`'s, if the inputs are example indices.

    Attributes:
        state_shapes: The shape and dtype of each array of the `DeviceState`.
    """

    def __init__(
        self,
        updates: Sequence[Update],
        dropout: DropoutRates,
        compute_config: ComputeConfig,
        data_parallel: DataParallel,
        variables: Variables,
        resident_data: ResidentData | None = None,
    ) -> None:
        self._data_parallel, self._resident_data = data_parallel, resident_data
        self._is_cpu, self._next_release_time = jax.default_backend() == "cpu", 0.0
        self._layout = layout = build_param_layout(variables, updates)
        self._create_state = functools.partial(create_train_state, updates=updates, seed=0)
        shapes = jax.eval_shape(lambda tree: self._create_state(layout.merge(tree)), variables)
        self.state_shapes, structure = jax.tree.flatten(shapes)
        self._structure = structure

        def run_step(
            leaves: DeviceState, inputs: StepInputs, resident_data: ResidentData | None
        ) -> tuple[DeviceState, StepMetrics]:
            state, batch = (
                jax.tree.unflatten(structure, leaves),
                gather_batch(inputs, resident_data),
            )
            state, metrics = train_step(
                updates, dropout, compute_config, state, batch, layout=layout
            )
            return jax.tree.leaves(state), StepMetrics.pack(metrics | count_tokens(batch))

        self._mapped_step = data_parallel.jit(run_step, donate=True, num_constants=1)

    def create_state(self, variables: Variables, seed: int) -> TrainState:
        """Returns the state at step 0, in host memory."""
        merged = self._layout.merge(jax.device_get(variables))
        state = jax.jit(lambda tree: self._create_state(tree)._replace(variables={}))(merged)
        state = state._replace(seed=np.array(seed, np.uint32))
        return self._layout.split(jax.device_get(state))._replace(variables=variables)

    def put_state(self, state: TrainState) -> DeviceState:
        """Copies a state from host memory to the devices."""
        return self._data_parallel.replicate(jax.tree.leaves(self._layout.merge(state)))

    def fetch_state(self, leaves: DeviceState) -> TrainState:
        """Returns the state in host memory. On a CPU it is valid only until the next step."""
        return self._layout.split(jax.tree.unflatten(self._structure, jax.device_get(leaves)))

    def lower(self, leaves: DeviceState, inputs: StepInputs) -> jax.stages.Lowered:
        """Traces the step. The arguments may be shapes, such as `state_shapes`."""
        return self._mapped_step.lower(leaves, inputs, self._resident_data)

    def precompile(self, leaves: DeviceState, all_inputs: Iterable[StepInputs]) -> None:
        """Compiles the step for the shapes of `all_inputs`, several at a time."""
        # Tracing holds the GIL and compiling does not. Each compiler also has threads of its own.
        with ThreadPoolExecutor(max(2, (os.process_cpu_count() or 1) // 2)) as executor:
            futures = [executor.submit(self.lower(leaves, inputs).compile) for inputs in all_inputs]
        for future in futures:
            future.result()

    def __call__(self, leaves: DeviceState, inputs: StepInputs) -> tuple[DeviceState, StepMetrics]:
        """Dispatches one step, which may reuse the buffers of `leaves`."""
        outputs = self._mapped_step(leaves, inputs, self._resident_data)
        if self._is_cpu and time.monotonic() > self._next_release_time:
            self._next_release_time = time.monotonic() + _MEMORY_RELEASE_SECONDS
            release_free_memory()
        return outputs
