import jax
import numpy as np
import pytest

from vgmt_jax.ops.newton_schulz import orthogonalize


@pytest.mark.parametrize(("backend", "tolerance"), [("cpu", 1e-4), ("gpu", 0.08)])
def test_orthogonalize_applies_the_quintic_to_each_singular_value(monkeypatch, backend, tolerance):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    rng = np.random.default_rng(0)
    shapes = {"square": (3, 16, 16), "wide": (2, 16, 40), "tall": (1, 40, 16), "thin": (1, 50, 1)}
    stacks = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    stacks = {name: x / np.linalg.norm(x, axis=(1, 2), keepdims=True) for name, x in stacks.items()}
    for name, actual in jax.jit(lambda stacks: orthogonalize(stacks))(stacks).items():
        left, values, right = np.linalg.svd(np.float64(stacks[name]), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        expected = left * values[:, None] @ right
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)
