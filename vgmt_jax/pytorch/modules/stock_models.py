"""The stock classes, with a loss that is correct under gradient accumulation.

`trust_remote_code=True` selects these. They keep the stock names, so that `config.architectures`
names a class that converters and servers know.
"""

import transformers

from .token_loss import use_token_loss


class BartForConditionalGeneration(transformers.BartForConditionalGeneration):
    forward = use_token_loss(transformers.BartForConditionalGeneration.forward)


class MBartForConditionalGeneration(transformers.MBartForConditionalGeneration):
    forward = use_token_loss(transformers.MBartForConditionalGeneration.forward)


class XLMWithLMHeadModel(transformers.XLMWithLMHeadModel):
    forward = use_token_loss(transformers.XLMWithLMHeadModel.forward)
