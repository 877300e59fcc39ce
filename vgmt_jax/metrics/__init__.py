"""Text metrics, their confidence intervals and significance tests. Nothing here imports JAX."""
