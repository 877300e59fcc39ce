"""Importing this package registers its architecture and its metric with vgmt_jax."""

from .metric import WordRecall
from .model import RegionAttentionModel

__all__ = ["RegionAttentionModel", "WordRecall"]
