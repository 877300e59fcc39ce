"""Corpora, batching and the feature store. Nothing here depends on a model."""
