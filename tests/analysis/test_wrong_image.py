import numpy as np

from vgmt_jax.analysis.wrong_image import zero_images
from vgmt_jax.evaluation.shuffles import make_shuffles


def test_make_shuffles_gives_each_sentence_a_different_image_each_time(read_split):
    split = read_split("test")
    shuffles = np.array([shuffle.image_indices for shuffle in make_shuffles(split)])
    assert (np.sort(shuffles) == np.sort(split.image_indices)).all()
    images_by_sentence = np.vstack([split.image_indices, shuffles]).T
    assert [len(set(images)) for images in images_by_sentence] == [6] * 12


def test_zero_images_zeroes_features(read_split):
    split = read_split("test")
    assert not zero_images(split).store.lookup(split.image_indices).features.any()
