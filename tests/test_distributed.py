import os
from unittest import mock

import pytest

from vgmt_jax import distributed

ALL_GPUS = []  # JAX restricts the visible devices only for a list that is not empty


def create_slurm_environment(tasks_per_node, visible_gpus, **variables):
    """Returns the environment of the last task on the third node."""
    return {
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "SLURM_NODEID": "2",
        "SLURM_LOCALID": "0" if tasks_per_node.endswith("1") else "1",
        "CUDA_VISIBLE_DEVICES": visible_gpus,
        **variables,
    }


def create_mpi_environment(task_count):
    return {
        "OMPI_COMM_WORLD_LOCAL_SIZE": str(task_count),
        "OMPI_COMM_WORLD_LOCAL_RANK": str(task_count - 1),
    }


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (create_slurm_environment("2(x2),1", "0,1,2,3"), ALL_GPUS),
        (create_slurm_environment("2(x3)", "0"), ALL_GPUS),
        (create_slurm_environment("2(x3)", "0,1", SLURM_GPUS_PER_TASK="a100:2"), ALL_GPUS),
        (create_slurm_environment("2(x3)", "2,3", SLURM_GPUS_ON_NODE="4"), ALL_GPUS),
        (create_slurm_environment("1,2(x2)", "4,5"), [1]),
        (create_slurm_environment("2(x3)", "0,1,2,3", SLURM_GPUS_PER_TASK="2"), [2, 3]),
        (create_slurm_environment("1,1,1", "0,1", JAX_LOCAL_DEVICE_IDS="1"), None),
        (
            create_slurm_environment("1,1,1", "0,1", SLURM_GPUS_PER_TASK="2")
            | create_mpi_environment(2),
            [1],
        ),
        (create_mpi_environment(1), ALL_GPUS),
        (create_mpi_environment(2), None),
        ({}, None),
    ],
)
def test_initialize_selects_the_gpus_of_a_scheduled_task(monkeypatch, environment, expected):
    jax = mock.Mock(**{"process_index.return_value": 0, "process_count.return_value": 1})
    monkeypatch.setattr(distributed, "jax", jax)
    with mock.patch.dict(os.environ, environment, clear=True):
        distributed.initialize("auto", None, None)
    jax.distributed.initialize.assert_called_once_with(local_device_ids=expected)
