"""The baselines: the same models and training steps in fast PyTorch. Nothing here imports JAX."""
