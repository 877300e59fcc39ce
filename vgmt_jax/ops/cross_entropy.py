"""Softmax cross-entropy with label smoothing and a single-pass gradient."""

import functools

import jax
import jax.numpy as jnp

type _Residuals = tuple[jax.Array, jax.Array, jax.Array]  # logits, labels, log-normalizers


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def cross_entropy(logits: jax.Array, labels: jax.Array, smoothing: float = 0.0) -> jax.Array:
    """Computes the cross-entropy of `logits` against smoothed one-hot `labels`.

    Args:
        logits: [..., num_classes]
        labels: Class indices, [...].
        smoothing: The probability that the target spreads uniformly over all classes.

    Returns:
        The loss in nats, with the shape of `labels`.
    """
    losses, _ = _compute_forward(logits, labels, smoothing)
    return losses


def _compute_forward(
    logits: jax.Array, labels: jax.Array, smoothing: float
) -> tuple[jax.Array, _Residuals]:
    logits = logits.reshape(labels.size, -1)
    log_normalizers = jax.nn.logsumexp(logits.astype(jnp.float32), axis=-1)
    label_logits = logits[jnp.arange(labels.size), labels.ravel()].astype(jnp.float32)
    losses = log_normalizers - (1 - smoothing) * label_logits
    if smoothing:
        losses -= smoothing * logits.mean(axis=-1, dtype=jnp.float32)
    return losses.reshape(labels.shape), (logits, labels, log_normalizers)


def _compute_backward(
    smoothing: float, residuals: _Residuals, cotangent: jax.Array
) -> tuple[jax.Array, None]:
    """Makes one pass over the logits, where automatic differentiation would make several."""
    logits, labels, log_normalizers = residuals
    is_label = jnp.arange(logits.shape[-1]) == labels.reshape(-1, 1)
    target = jnp.where(is_label, 1 - smoothing, 0) + smoothing / logits.shape[-1]
    probabilities = jnp.exp(logits - log_normalizers[:, None])
    logits_grad = cotangent.reshape(-1, 1) * (probabilities - target)
    return logits_grad.astype(logits.dtype).reshape(*labels.shape, -1), None


cross_entropy.defvjp(_compute_forward, _compute_backward)
