"""ImagiT with its generator, which always uses the conditioning mean and z = 0."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vgmt_jax.registry import register_torch_model

from .modeling_nmt import Regions, VgmtTranslator
from .modeling_parts import Aggregation, VgmtConfig


class NormedConvolution(nn.Module):
    """A 3 x 3 convolution followed by batch norm."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.convolution(x))

    def upsample(self, x: Tensor) -> Tensor:
        """Applies an up-block, which doubles the grid's height and width."""
        return self(functional.interpolate(x, scale_factor=2)).relu()


class Generator(nn.Module):
    """The imagination network, from an encoded sentence to a grid of visual tokens."""

    def __init__(self, width: int, visual_width: int, options: dict[str, int]) -> None:
        super().__init__()
        self.options = options
        channels, condition_size = options["channels"], options["condition_size"]
        seed_size = options["grid"] ** 2 * channels

        def make_convolutions(count: int, size: int) -> nn.ModuleList:
            return nn.ModuleList(NormedConvolution(size, size) for _ in range(count))

        self.condition = nn.Linear(width, 2 * condition_size)
        self.seed = nn.Linear(options["noise_size"] + condition_size, seed_size, bias=False)
        self.seed_norm = nn.BatchNorm1d(seed_size)
        self.f0_up = make_convolutions(options["up_blocks"], channels)
        self.word_projection = nn.Linear(width, channels, bias=False)
        self.residual_in = make_convolutions(2, 2 * channels)
        self.residual_out = make_convolutions(2, 2 * channels)
        self.f1_up = NormedConvolution(2 * channels, channels)
        self.output = nn.Linear(channels, visual_width)

    def forward(self, text: Tensor, mask: Tensor) -> Tensor:
        """Maps the encoded source [batch, length, width] to [batch, num_cells, visual_width]."""
        # Equations 5 and 6. The first unpadded position is the sentence token.
        sentence = text[torch.arange(len(text)), mask.int().argmax(dim=1)]
        mean, _ = self.condition(sentence).chunk(2, dim=-1)
        x = self.seed_norm(self.seed(functional.pad(mean, (self.options["noise_size"], 0)))).relu()
        x = x.unflatten(1, (self.options["grid"], self.options["grid"], -1)).permute(0, 3, 1, 2)
        for convolution in self.f0_up:
            x = convolution.upsample(x)

        # Equation 8: each cell attends to the source tokens.
        projected = self.word_projection(text)
        scores = torch.einsum("bchw,blc->bhwl", x, projected)
        weights = scores.masked_fill(~mask[:, None, None], -torch.inf).softmax(dim=-1)
        x = torch.cat([x, torch.einsum("bhwl,blc->bchw", weights, projected)], dim=1)

        # Equation 7: two residual blocks and an up-block.
        for first, second in zip(self.residual_in, self.residual_out, strict=True):
            x = x + second(first(x).relu())
        x = functional.avg_pool2d(self.f1_up.upsample(x), self.options["pool"])
        return self.output(x.flatten(2).transpose(1, 2))


@register_torch_model("imagit")
class VgmtImagiT(VgmtTranslator):
    """The memory is the aggregation of the imagined visual tokens and the encoded source."""

    def add_parts(self, config: VgmtConfig) -> None:
        visual_width = min(config.options["visual_width"], config.feature_width)
        self.generator = Generator(config.d_model, visual_width, config.options)
        self.aggregation = Aggregation(config, visual_width)

    def train(self, mode: bool = True) -> "VgmtImagiT":
        """Freezes batch norm's running statistics, so that fine-tuning works at any batch size."""
        super().train(mode)
        self.generator.eval()
        return self

    def encode(self, ids: Tensor, mask: Tensor, regions: Regions) -> tuple[Tensor, Tensor]:
        text = self.encode_words(ids, mask)
        imagined = self.generator(text, mask)
        return self.aggregation(text, mask, imagined, mask.new_ones(imagined.shape[:2]))
