"""A pre-trained TLM or vTLM encoder, with its token head and an optional region label head."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MBartPreTrainedModel
from transformers.modeling_outputs import MaskedLMOutput
from transformers.models.bart.modeling_bart import BartEncoder
from transformers.models.mbart.modeling_mbart import MBartEncoder

from vgmt_jax.registry import register_torch_model

from .modeling_parts import (
    RegionEmbedding,
    VgmtConfig,
    embed,
    make_region_mask,
    run_encoder,
    set_norm_epsilon,
)
from .token_loss import compute_token_loss


@dataclasses.dataclass
class VgmtMaskedLMOutput(MaskedLMOutput):
    """Adds `label_logits`, [batch, num_regions, num_labels], if the input has regions."""

    label_logits: Tensor | None = None


@register_torch_model("masked_lm")
class VgmtMaskedLM(MBartPreTrainedModel):
    """An encoder over [regions; text], whose output layer is tied to the token embedding."""

    config_class = VgmtConfig

    def __init__(self, config: VgmtConfig) -> None:
        super().__init__(config)
        self.encoder = MBartEncoder(config) if config.pre_norm else BartEncoder(config)
        self.languages = nn.Embedding(len(config.languages), config.d_model)
        self.word_bias = nn.Parameter(torch.zeros(config.vocab_size))
        if config.feature_width:
            self.regions = RegionEmbedding(config)
        if config.region_labels:
            self.label_head = nn.Linear(config.d_model, len(config.region_labels))
        self.add_parts(config)
        set_norm_epsilon(self, config)
        self.post_init()

    def add_parts(self, config: VgmtConfig) -> None:
        """Creates a subclass's additional submodules, under their Flax names."""

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        langs: Tensor,
        position_ids: Tensor,
        features: Tensor | None = None,
        boxes: Tensor | None = None,
        region_mask: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> VgmtMaskedLMOutput:
        """Predicts each token, and each region's label.

        Args:
            input_ids: A sentence or a concatenated sentence pair, [batch, length].
            attention_mask: 0 at padding, [batch, length].
            langs: Indices into `config.languages`, [batch, length].
            position_ids: [batch, length]. They restart at the second sentence.
            features: [batch, num_regions, feature_width], or None for text only.
            boxes: [batch, num_regions, 4].
            region_mask: 0 at absent regions, [batch, num_regions].
            labels: The token ids to predict and -100 elsewhere, [batch, length].
            num_items_in_batch: The loss's divisor under gradient accumulation.
        """
        token_embedding, mask = self.encoder.embed_tokens, attention_mask.bool()
        x = embed(self.encoder, token_embedding(input_ids) + self.languages(langs), position_ids)
        num_regions = 0
        if features is not None:
            num_regions = features.shape[1]
            x = torch.cat([self.regions(features.to(x.dtype), boxes), x], dim=1)
            mask = torch.cat([make_region_mask(features, region_mask), mask], dim=1)
        x = run_encoder(self.encoder, x, mask)
        logits = x[:, num_regions:] @ token_embedding.weight.T + self.word_bias
        loss = label_logits = None
        if labels is not None:
            loss = compute_token_loss(logits, labels, num_items_in_batch)
        if num_regions and self.config.region_labels:
            label_logits = self.label_head(x[:, :num_regions])
        return VgmtMaskedLMOutput(loss=loss, logits=logits, label_logits=label_logits)
