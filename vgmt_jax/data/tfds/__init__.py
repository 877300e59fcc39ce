"""Public corpora through TensorFlow Datasets. Importing this package registers its builders."""

from vgmt_jax.data.tfds.conceptual_captions import ConceptualCaptions
from vgmt_jax.data.tfds.multi30k import Multi30k

__all__ = ["ConceptualCaptions", "Multi30k"]
