"""ImagiT (Long et al. 2021): imagines visual tokens from the source, and translates with both."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vgmt_jax.data.records import Batch, Regions, TokenBatch
from vgmt_jax.models.aggregation import Aggregation
from vgmt_jax.models.base import TranslationModel, Variables
from vgmt_jax.models.imagination import whitening
from vgmt_jax.models.imagination.captioner import Captioner
from vgmt_jax.models.imagination.discriminator import Discriminator
from vgmt_jax.models.imagination.generator import Condition, Generator
from vgmt_jax.models.layers import masked_mean
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.models.transformer import States
from vgmt_jax.registry import register_architecture
from vgmt_jax.settings import Count, Positive, Settings


class ImagiTOptions(Settings, frozen=True):
    """The settings under `config.options.imagit`.

    Attributes:
        channels: The channels of the generator's feature maps.
        grid: The side of F0's first feature map.
        up_blocks: The number of up-blocks in F0. F1 has one more. Each doubles the side.
        pool: The side of the squares of cells that are averaged into one token.
        condition_size: The size of the conditioning vector.
        noise_size: The size of z.
        visual_width: The number of whitened components, limited to the features' width.
        discriminator_width: The discriminator's hidden size.
        captioner_width: The captioner's hidden size.
    """

    channels: Positive = 32
    grid: Positive = 3
    up_blocks: Count = 0
    pool: Positive = 1
    condition_size: Positive = 100
    noise_size: Positive = 100
    visual_width: Positive = 64
    discriminator_width: Positive = 128
    captioner_width: Positive = 128

    def __post_init__(self) -> None:
        side = self.grid * 2 ** (self.up_blocks + 1)
        if side % self.pool:
            raise ValueError(
                f"pool={self.pool} must divide {side}, the side of the last feature map with "
                f"grid={self.grid} and up_blocks={self.up_blocks}"
            )


class ImaginedFeatures(NamedTuple):
    """The result of `ImagiT.imagine`."""

    text: States  # the encoded source
    tokens: jax.Array  # f1: [batch, num_cells, visual_width]
    condition: Condition

    @property
    def sentence(self) -> jax.Array:
        """[batch, width]: the state of the opening `</s>`, the paper's sentence token."""
        return self.text.vectors[:, 0]

    @property
    def mask(self) -> jax.Array:
        """[batch, num_cells]: false for a sequence that is padding."""
        return jnp.broadcast_to(self.text.segments[:, :1] > 0, self.tokens.shape[:2])


@register_architecture("imagit")
class ImagiT(TranslationModel):
    """A Transformer with a generator, and a discriminator and a captioner that train it."""

    options: ImagiTOptions

    options_type = ImagiTOptions
    imagines = True
    supports_packing = False  # each sentence needs its own grid of visual tokens
    training_only = ("discriminator", "captioner")

    @property
    def visual_width(self) -> int:
        """The width of the imagined tokens and of the whitened regions."""
        assert self.spec.features is not None
        return min(self.options.visual_width, self.spec.features.width)

    def setup(self) -> None:
        super().setup()
        options = self.options
        self.generator = Generator(
            channels=options.channels,
            grid=options.grid,
            up_blocks=options.up_blocks,
            pool=options.pool,
            condition_size=options.condition_size,
            noise_size=options.noise_size,
            output_width=self.visual_width,
        )
        self.aggregation = Aggregation(self.spec.transformer)
        self.whitening = whitening.Whitening(self.visual_width)
        self.discriminator = Discriminator(options.discriminator_width)
        self.captioner = Captioner(self.spec.vocabulary_size, options.captioner_width)

    def encode(
        self, source: TokenBatch, regions: Regions | None, rng: TrainingRng | None
    ) -> States:
        return self.aggregate(self.imagine(source, rng, has_images=regions is not None), rng)

    def imagine(
        self, source: TokenBatch, rng: TrainingRng | None, *, has_images: bool = True
    ) -> ImaginedFeatures:
        """Encodes `source` and generates visual tokens. `Generator` describes `has_images`."""
        text = self.encoder(self.embed(source, rng), rng)
        return ImaginedFeatures(text, *self.generator(text, rng, has_images))

    def aggregate(self, imagined: ImaginedFeatures, rng: TrainingRng | None) -> States:
        """Returns the memory, [batch, num_cells + source_length, width]."""
        visual = States(imagined.tokens, imagined.mask.astype(jnp.int32))
        return self.aggregation(imagined.text, visual, rng)

    def pool_image(self, regions: Regions) -> jax.Array:
        """Returns the mean whitened region, for the captioner, the ranking loss and retrieval."""
        return masked_mean(self.whitening(regions.features), regions.mask)

    @nn.nowrap
    def zero_imagination(self, variables: Variables) -> Variables:
        params = variables["params"]
        zero_output = jax.tree.map(np.zeros_like, params["generator"]["output"])
        generator = params["generator"] | {"output": zero_output}
        return variables | {"params": params | {"generator": generator}}

    def touch_all_params(self, batch: Batch) -> object:
        assert batch.regions is not None
        imagined = self.imagine(batch.source, None)
        image = self.discriminator.encode_image(imagined.tokens, imagined.mask)
        return (
            self(batch),
            self.discriminator.score_unconditional(image),
            self.discriminator.score_conditional(image, imagined.sentence),
            self.captioner(self.pool_image(batch.regions), batch.source.tokens, None),
        )

    @nn.nowrap
    def calibrate(self, variables: Variables, sample: Callable[[], Regions]) -> Variables:
        regions = sample()
        fitted = whitening.fit_whitening(regions.features[regions.mask], self.visual_width)
        return variables | {whitening.COLLECTION: {"whitening": fitted}}
