"""The config, the encoder's forward pass, and the submodules that several ports share."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import MBartConfig
from transformers.models.mbart.modeling_mbart import MBartEncoderLayer

from .layers import EncoderLayer, merge_heads, split_heads

_DEFAULT_NORM_EPSILON = 1e-5  # of `nn.LayerNorm`


class VgmtConfig(MBartConfig):
    """mBART's config, with the settings that it lacks.

    Attributes:
        pre_norm: Whether each layer norm precedes its sublayer.
        norm_epsilon: The layer norms' epsilon.
        share_embeddings: Whether the encoder and the decoder share the token embedding.
        region_dropout: The dropout rate of the projected regions.
        languages: The language codes, in the order of the language embedding.
        uses_images: Whether translating takes region features.
        detector: The name of the feature extractor, or None.
        feature_width: The size of a region's feature vector, or None.
        region_labels: The names of the detector's classes.
        options: The architecture's own options, as a dictionary.
    """


def set_norm_epsilon(model: nn.Module, config: VgmtConfig) -> None:
    """Sets `config.norm_epsilon` in each layer norm that has PyTorch's default epsilon."""
    for module in model.modules():
        if isinstance(module, nn.LayerNorm) and module.eps == _DEFAULT_NORM_EPSILON:
            module.eps = config.norm_epsilon


def run_layer(layer: nn.Module, x: Tensor, context: Tensor, mask: Tensor, pre_norm: bool) -> Tensor:
    """Applies a stock BART or mBART encoder layer, with keys and values from `context`.

    Args:
        layer: The layer that holds the weights.
        x: [batch, num_queries, width].
        context: [batch, num_keys, width].
        mask: True at the visible keys, [batch, num_keys].
        pre_norm: Whether each layer norm precedes its sublayer.

    Returns:
        [batch, num_queries, width].
    """
    attention = layer.self_attn
    attention_norm, feed_forward_norm = layer.self_attn_layer_norm, layer.final_layer_norm

    def add_residual(x: Tensor, update: Tensor, norm: nn.Module) -> Tensor:
        x = x + functional.dropout(update, layer.dropout, layer.training)
        return x if pre_norm else norm(x)

    queries = x
    if pre_norm:
        queries, context = attention_norm(x), attention_norm(context)
    attended = functional.scaled_dot_product_attention(
        split_heads(attention.q_proj(queries), attention.num_heads),
        split_heads(attention.k_proj(context), attention.num_heads),
        split_heads(attention.v_proj(context), attention.num_heads),
        attn_mask=mask[:, None, None],
        dropout_p=attention.dropout if layer.training else 0.0,
    )
    x = add_residual(x, attention.out_proj(merge_heads(attended)), attention_norm)
    hidden = layer.activation_fn(layer.fc1(feed_forward_norm(x) if pre_norm else x))
    return add_residual(x, layer.fc2(hidden), feed_forward_norm)


def embed(encoder: nn.Module, vectors: Tensor, positions: Tensor) -> Tensor:
    """Adds position embeddings to `vectors` [batch, length, width], then normalizes them."""
    position_embedding = encoder.embed_positions
    x = vectors + position_embedding.weight[positions + position_embedding.offset]
    return functional.dropout(encoder.layernorm_embedding(x), encoder.dropout, encoder.training)


def run_encoder(encoder: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    """Applies the encoder's layers to `x` [batch, length, width], with `mask` [batch, length]."""
    for layer in encoder.layers:
        if isinstance(layer, EncoderLayer):
            x = layer(x, mask)
        else:
            x = run_layer(layer, x, x, mask, encoder.config.pre_norm)
    return encoder.layer_norm(x) if encoder.config.pre_norm else x


def masked_mean(tokens: Tensor, mask: Tensor) -> Tensor:
    """Averages [batch, length, width] where `mask` is true. An all-false mask gives zeros."""
    return (tokens * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)


def make_region_mask(features: Tensor, region_mask: Tensor | None) -> Tensor:
    """Returns `region_mask` as booleans, [batch, num_regions]. None means that all are present."""
    if region_mask is None:
        return features.new_ones(features.shape[:2], dtype=torch.bool)
    return region_mask.bool()


class RegionEmbedding(nn.Module):
    """VTLM's embedding of a region: its features, its box, and the image's language embedding."""

    def __init__(self, config: VgmtConfig) -> None:
        super().__init__()
        self.projector = nn.Linear(config.feature_width, config.d_model)
        self.box_encoding = nn.Linear(4, config.d_model)
        self.language = nn.Parameter(torch.zeros(config.d_model))
        self.dropout = nn.Dropout(config.region_dropout)

    def forward(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Returns the encoder's input, [batch, num_regions, width]."""
        x = self.projector(features).relu() + self.box_encoding(boxes).relu() + self.language
        return self.dropout(x)


class RegionProjection(nn.Module):
    """Standardizes each feature dimension with frozen statistics, then projects and normalizes."""

    mean: Tensor
    scale: Tensor

    def __init__(self, config: VgmtConfig) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(config.feature_width))
        self.register_buffer("scale", torch.ones(config.feature_width))
        self.linear = nn.Linear(config.feature_width, config.d_model)
        self.norm = nn.LayerNorm(config.d_model)
        self.dropout = nn.Dropout(config.region_dropout)

    def forward(self, features: Tensor) -> Tensor:
        """Maps [batch, num_regions, feature_width] to [batch, num_regions, width]."""
        return self.dropout(self.norm(self.linear((features - self.mean) * self.scale)))


class Aggregation(nn.Module):
    """Multimodal self-attention. Queries are [visual; text]; keys and values are text only."""

    def __init__(self, config: VgmtConfig, visual_width: int) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        self.projector = nn.Linear(visual_width, config.d_model)
        self.dropout = nn.Dropout(config.region_dropout)
        self.layer = MBartEncoderLayer(config)
        self.final_norm = nn.LayerNorm(config.d_model) if config.pre_norm else nn.Identity()

    def forward(
        self, text: Tensor, mask: Tensor, visual: Tensor | None, visual_mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the memory [batch, num_visual + length, width] and its mask."""
        x, memory_mask = text, mask
        if visual is not None:
            x = torch.cat([self.dropout(self.projector(visual)), x], dim=1)
            memory_mask = torch.cat([visual_mask, mask], dim=1)
        return self.final_norm(run_layer(self.layer, x, text, mask, self.pre_norm)), memory_mask
