"""ImagiT's generator, discriminator and captioner in PyTorch, with the shipped configs' options."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import softplus

from tools.benchmark.baseline.transformer import MaskedStates, Weights, apply_linear


def generate_features(
    weights: Weights, text: MaskedStates, z: Tensor, epsilon: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs the generator.

    Args:
        weights: The generator's weights.
        text: The encoded source. Its first position is the sentence embedding.
        z: The latent sample, [batch, noise_size].
        epsilon: The normal sample of conditioning augmentation, [batch, condition_size].

    Returns:
        The visual tokens, [batch, cells, width], and the KL loss of conditioning augmentation.
    """
    statistics = apply_linear(weights["condition"], text.vectors[:, 0]).float()
    mean, log_variance = statistics.chunk(2, dim=-1)
    condition = mean + (log_variance / 2).exp() * epsilon
    cells = apply_linear(weights["seed"], torch.cat([z, condition], -1))
    projected = apply_linear(weights["word_projection"], text.vectors)
    cells = _apply_batch_norm(weights["seed_norm"], cells).relu()
    cells = cells.unflatten(1, (-1, projected.shape[-1]))
    context = functional.scaled_dot_product_attention(
        cells, projected, projected, attn_mask=text.mask[:, None], scale=1
    )
    side = round(cells.shape[1] ** 0.5)
    x = torch.cat([cells, context], -1).unflatten(1, (side, side)).permute(0, 3, 1, 2)
    for index in range(2):
        hidden = _apply_convolution(weights[f"residual_in_{index}"], x).relu()
        x = x + _apply_convolution(weights[f"residual_out_{index}"], hidden)
    x = _apply_convolution(weights["f1_up"], functional.interpolate(x, scale_factor=2)).relu()
    kl_loss = (mean**2 + log_variance.exp() - 1 - log_variance).mean() / 2
    return apply_linear(weights["output"], x.flatten(2).mT).float(), kl_loss


def compute_discriminator_losses(
    weights: Weights, real: Tensor, generated: Tensor, sentences: Tensor
) -> dict[str, Tensor]:
    """Takes features [batch, regions, width] and sentence embeddings [batch, model_width].

    All images of a batch differ, so the next example's sentence is a valid negative.
    """
    real, generated = _pool_features(weights, real), _pool_features(weights, generated)
    real_loss = softplus(-_discriminate(weights, real, sentences))
    generated_loss = softplus(_discriminate(weights, generated, sentences))
    mismatched_logits = _discriminate(weights, real, sentences.roll(-1, dims=0))[:, 1]
    return {
        "discriminator": (real_loss + generated_loss).mean(),
        "mismatch": softplus(mismatched_logits).mean() / 2,
    }


def compute_adversarial_loss(weights: Weights, generated: Tensor, sentences: Tensor) -> Tensor:
    """Returns the generator's non-saturating loss. `weights` are the discriminator's."""
    return softplus(-_discriminate(weights, _pool_features(weights, generated), sentences)).mean()


def compute_ranking_loss(generated: Tensor, real: Tensor, margin: float) -> Tensor:
    """Returns the hinge loss on the cosine similarities of pooled features, [batch, width]."""
    similarities = functional.normalize(generated) @ functional.normalize(real).T
    violations = (margin + similarities - similarities.diagonal()[:, None]).relu()
    return violations.sum(dim=1).mean() - margin  # each diagonal entry adds one margin


class Captioner:
    """The LSTM captioner. It is frozen, as it is while the generator trains."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.token_embedding = weights["words"]["embedding"]
        width, device = self.token_embedding.shape[1], self.token_embedding.device
        self._lstm = nn.LSTM(width, width, batch_first=True, device=device)

        def stack_gates(prefix: str, name: str) -> Tensor:
            return torch.cat([weights["lstm"][prefix + gate][name] for gate in "ifgo"])

        bias = stack_gates("h", "bias")
        self._lstm.load_state_dict(
            {
                "weight_ih_l0": stack_gates("i", "kernel"),
                "weight_hh_l0": stack_gates("h", "kernel"),
                "bias_ih_l0": torch.zeros_like(bias),
                "bias_hh_l0": bias,
            }
        )
        self._lstm.requires_grad_(False)

    def __call__(self, features: Tensor, token_ids: Tensor) -> Tensor:
        """Maps features [batch, width] and ids [batch, length] to the output layer's input."""
        cell, hidden = apply_linear(self.weights["start"], features)[None].float().chunk(2, dim=-1)
        scale = self.token_embedding.shape[1] ** 0.5
        inputs = functional.embedding(token_ids, self.token_embedding) * scale
        states, _ = self._lstm(inputs, (hidden.tanh(), cell.contiguous()))
        return apply_linear(self.weights["output"], states)


def _apply_batch_norm(weights: Weights, x: Tensor) -> Tensor:
    return functional.batch_norm(x, None, None, weights["scale"], weights["bias"], training=True)


def _apply_convolution(weights: Weights, x: Tensor) -> Tensor:
    kernel = weights["convolution"]["kernel"].unflatten(1, (-1, 3, 3))
    return _apply_batch_norm(weights["norm"], functional.conv2d(x, kernel, padding=1))


def _pool_features(weights: Weights, x: Tensor) -> Tensor:
    for index in range(2):
        x = functional.leaky_relu(apply_linear(weights[f"trunk_{index}"], x), 0.2)
    return x.float().mean(dim=1)


def _discriminate(weights: Weights, pooled: Tensor, sentences: Tensor) -> Tensor:
    """Returns the logits of D(x) and D(x, s), [batch, 2]."""
    joint = apply_linear(weights["joint"], torch.cat([pooled, sentences.detach()], dim=-1))
    conditional = apply_linear(weights["conditional_head"], functional.leaky_relu(joint, 0.2))
    unconditional = apply_linear(weights["unconditional_head"], pooled)
    return torch.cat([unconditional, conditional], -1).float()
