"""The text-only translation model, which is also the base class of the other ports."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import BartModel
from transformers.modeling_outputs import BaseModelOutput

from vgmt_jax.registry import register_torch_model

from .modeling_parts import VgmtConfig, embed, make_region_mask, run_encoder, set_norm_epsilon
from .stock_models import MBartForConditionalGeneration


class Regions(NamedTuple):
    """The region features of one image for each sentence."""

    features: Tensor  # [batch, num_regions, feature_width]
    boxes: Tensor | None  # [batch, num_regions, 4]: ymin, xmin, ymax, xmax in [0, 1]
    mask: Tensor  # [batch, num_regions]; all false for a sentence without an image


@register_torch_model("nmt")
class VgmtTranslator(MBartForConditionalGeneration):
    """Computes the memory with `encode`, and leaves decoding and its cache to the stock decoder.

    A port subclasses it, and overrides `add_parts` and `encode`.

    Attributes:
        sees_pictures: Whether `encode` receives regions. It follows the JAX architecture.
        encoder_layer_type: A subclass of `layers.EncoderLayer` that replaces the stock layers.
        decoder_layer_type: A subclass of `layers.DecoderLayer` that replaces the stock layers.
    """

    config_class = VgmtConfig
    sees_pictures = False
    encoder_layer_type: type[nn.Module] | None = None
    decoder_layer_type: type[nn.Module] | None = None

    def __init__(self, config: VgmtConfig) -> None:
        super().__init__(config)
        self.sees_pictures = self.sees_pictures or config.uses_images
        if not config.pre_norm:
            self.model = BartModel(config)
        if not config.share_embeddings:
            self.source_words = nn.Embedding(config.vocab_size, config.d_model)
        if self.encoder_layer_type is not None:
            self.model.encoder.layers = nn.ModuleList(
                self.encoder_layer_type(config) for _ in range(config.encoder_layers)
            )
        if self.decoder_layer_type is not None:
            self.model.decoder.layers = nn.ModuleList(
                self.decoder_layer_type(config, index) for index in range(config.decoder_layers)
            )
        self.add_parts(config)
        set_norm_epsilon(self, config)
        self.post_init()

    def add_parts(self, config: VgmtConfig) -> None:
        """Creates the architecture's additional submodules, under their Flax names."""

    def encode(self, ids: Tensor, mask: Tensor, regions: Regions) -> tuple[Tensor, Tensor]:
        """Computes the memory, to which the decoder attends.

        Args:
            ids: The source token ids, [batch, source_length].
            mask: False at padding, [batch, source_length].
            regions: The images. None unless `sees_pictures`.

        Returns:
            The memory [batch, memory_length, width], and its boolean mask [batch, memory_length].
        """
        return self.encode_words(ids, mask), mask

    def embed_words(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Returns the encoder's input for the source tokens, [batch, source_length, width]."""
        embedding = self.model.shared if self.config.share_embeddings else self.source_words
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
        return embed(self.model.encoder, embedding(ids), positions)

    def encode_words(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Returns the encoder's output for the source tokens, [batch, source_length, width]."""
        return run_encoder(self.model.encoder, self.embed_words(ids, mask), mask)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        features: Tensor | None = None,
        boxes: Tensor | None = None,
        region_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        labels: Tensor | None = None,
        encoder_outputs: BaseModelOutput | None = None,
        **kwargs: Any,
    ) -> Any:
        """Runs mBART's `forward`. `features`, `boxes` and `region_mask` are as in `Regions`."""
        if encoder_outputs is None:
            encoder_outputs, attention_mask = self._compute_memory(
                input_ids, attention_mask, features, boxes, region_mask
            )
        return super().forward(
            encoder_outputs=encoder_outputs,
            attention_mask=attention_mask,
            decoder_input_ids=decoder_input_ids,
            labels=labels,
            **kwargs,
        )

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        features: Tensor | None = None,
        boxes: Tensor | None = None,
        region_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """Runs mBART's `generate`. `features`, `boxes` and `region_mask` are as in `Regions`."""
        kwargs.pop("labels", None)
        memory, memory_mask = self._compute_memory(
            input_ids, attention_mask, features, boxes, region_mask
        )
        return super().generate(encoder_outputs=memory, attention_mask=memory_mask, **kwargs)

    def _compute_memory(
        self,
        ids: Tensor,
        mask: Tensor | None,
        features: Tensor | None,
        boxes: Tensor | None,
        region_mask: Tensor | None,
    ) -> tuple[BaseModelOutput, Tensor]:
        mask = ids != self.config.pad_token_id if mask is None else mask.bool()
        regions: Any = None
        if self.sees_pictures:
            if features is None:
                raise ValueError(
                    "this model needs images: give `features` and `boxes`. For a sentence without "
                    "an image, give zeros and a `region_mask` that is all false"
                )
            if boxes is not None:
                boxes = boxes.to(self.dtype)
            region_mask = make_region_mask(features, region_mask)
            regions = Regions(features.to(self.dtype), boxes, region_mask)
        memory, memory_mask = self.encode(ids, mask, regions)
        return BaseModelOutput(memory), memory_mask.long()
