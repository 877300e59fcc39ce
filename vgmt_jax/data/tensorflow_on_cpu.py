"""TensorFlow, restricted to the CPU. It takes seconds to import, so import this module lazily."""

import tensorflow as tf

tf.config.set_visible_devices([], "GPU")  # otherwise it allocates the memory that JAX needs

__all__ = ["tf"]
