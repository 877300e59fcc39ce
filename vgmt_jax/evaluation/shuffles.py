"""Seeded reassignments of a split's images to its sentences."""

import dataclasses

import numpy as np

from vgmt_jax.data.splits import Split

NUM_SHUFFLES = 5


def make_shuffles(split: Split) -> list[Split]:
    """Returns up to `NUM_SHUFFLES` copies of `split`, with each image replaced by another.

    They are the rotations of one seeded permutation, so an image gets a different replacement in
    every copy, as the randomization tests assume. A split with one image keeps it.
    """
    distinct_images = np.unique(split.image_indices[split.has_image])
    permutation = np.random.default_rng(0).permutation(distinct_images)
    shuffle_count = max(1, min(NUM_SHUFFLES, len(permutation) - 1))
    shuffles = []
    for shift in range(1, shuffle_count + 1):
        replacements = dict(zip(permutation, np.roll(permutation, shift), strict=True))
        image_indices = np.array([replacements.get(index, index) for index in split.image_indices])
        shuffles.append(dataclasses.replace(split, image_indices=image_indices))
    return shuffles
