"""The parts of `tools.check_gpu`. See docs/scale.md."""
