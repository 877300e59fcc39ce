"""Transforms arrays of the structured dtype `FeatureSpec.record`, one record per image."""

import numpy as np

from vgmt_jax.data.records import Regions


def truncate_records(records: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Converts `records`, [n], to a record `dtype` with fewer regions, keeping the first ones."""
    if records.dtype == dtype:
        return records
    (num_regions,) = dtype["labels"].shape
    truncated = np.empty(len(records), dtype)
    for field in ("features", "boxes", "labels", "scores"):
        truncated[field] = records[field][:, :num_regions]
    truncated["count"] = np.minimum(records["count"], num_regions)
    return truncated


def gather_regions(records: np.ndarray, indices: np.ndarray) -> Regions:
    """Converts the records at `indices`, [batch], to arrays of shape [batch, num_regions, ...]."""
    return Regions(
        features=records["features"][indices],
        boxes=records["boxes"][indices].astype(np.float32),
        labels=records["labels"][indices].astype(np.int32),
        scores=records["scores"][indices].astype(np.float32),
        mask=np.arange(records["labels"].shape[1]) < records["count"][indices, None],
    )
