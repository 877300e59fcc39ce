"""The checksums by which a rerun recognizes its data. Their keys are stored in `run.json`."""

from collections.abc import Mapping

import numpy as np

from vgmt_jax.data.image_names import NO_IMAGE
from vgmt_jax.experiment import example_cache
from vgmt_jax.experiment.stage_data import StageData
from vgmt_jax.experiment.workdir import PREPARED, Workdir
from vgmt_jax.model_io import TrainedModel


def compute_checksums(
    stage_data: Mapping[str, StageData], init_model: TrainedModel | None, workdir: Workdir
) -> dict[str, str]:
    """Returns the checksums of the init model and of each stage's text and features.

    Training files whose bytes are those of the example cache are not parsed: their recorded
    checksums are reused.
    """
    recorded, checksums = workdir.record.checksums, {}
    if init_model:
        checksums["the starting weights"] = init_model.compute_checksum()
    for name, data in stage_data.items():
        is_cached = example_cache.is_current(workdir.path / PREPARED / name, data.fingerprint)
        key = f"the train data of {name}"
        checksums[key] = recorded[key] if is_cached else data.read_train().compute_checksum()
        checksums[f"the val data of {name}"] = data.val.compute_checksum()

        # A version 1 run lacks this key; the two above cover only a sample of the records.
        key = f"the features of {name}"
        if data.store and is_cached and key in recorded:
            checksums[key] = recorded[key]
        elif data.store and (key in recorded or not workdir.has_started):
            indices = np.concatenate([data.read_train().image_indices, data.val.image_indices])
            checksums[key] = data.store.digest_records(indices[indices != NO_IMAGE])[:16]

        if data.monolingual:
            checksums[f"the untranslated text of {name}"] = " ".join(
                split.compute_checksum() for split in data.monolingual
            )
    return checksums
