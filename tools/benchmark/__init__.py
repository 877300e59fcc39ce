"""Benchmarks of vgmt_jax against PyTorch, Transformers and CTranslate2. See docs/performance.md."""
