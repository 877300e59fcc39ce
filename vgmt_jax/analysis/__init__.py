"""Analyses of how a model uses images: one module and one typed result for each."""
