import dataclasses

import jax
import pytest

from tests import tiny
from vgmt_jax.errors import UserError
from vgmt_jax.models.architectures.nmt import NMTModel
from vgmt_jax.models.layers import DecoderLayer, EncoderLayer
from vgmt_jax.models.transformer import Decoder, Encoder


@pytest.mark.parametrize("mode", ["inference", "training", "rematerialized"])
def test_stack_calls_layer_overrides_with_their_fields(mode):
    calls = []

    class CustomEncoderLayer(EncoderLayer):
        tags: list | None = None  # unhashable, so it cannot be a static argument

        def __call__(self, *arguments):
            calls.append((*self.path, *self.tags))
            return super().__call__(*arguments)

    class CustomDecoderLayer(DecoderLayer):
        def __call__(self, *arguments):
            calls.append((*self.path, "call"))
            return super().__call__(*arguments)

        def decode(self, *arguments):
            calls.append((*self.path, "decode"))
            return super().decode(*arguments)

    class CustomEncoder(Encoder):
        def build_layer(self):
            return CustomEncoderLayer(self.spec.transformer, tags=["tag"])

    class CustomDecoder(Decoder):
        layer_type = CustomDecoderLayer

    class CustomModel(NMTModel):
        encoder_type, decoder_type = CustomEncoder, CustomDecoder

    model, variables = tiny.build_tiny_model("nmt")
    rng = None
    if mode != "inference":
        rng = dataclasses.replace(tiny.make_rng(2), rematerialize=mode == "rematerialized")
    jax.eval_shape(CustomModel(model.spec).apply, variables, tiny.make_batch(2), rng)
    assert calls == [
        ("encoder", "layers_0", "tag"),
        ("encoder", "layers_1", "tag"),
        ("decoder", "layers_0", "call"),
        ("decoder", "layers_0", "decode"),
        ("decoder", "layers_1", "call"),
        ("decoder", "layers_1", "decode"),
    ]


def test_decoder_rejects_projected_memory_without_batch_axis():
    class UnbatchedLayer(DecoderLayer):
        def project_memory(self, memory):
            return memory.vectors[0]

    class CustomDecoder(Decoder):
        layer_type = UnbatchedLayer

    class CustomModel(NMTModel):
        decoder_type = CustomDecoder

    with pytest.raises(UserError, match=r"UnbatchedLayer\.project_memory .* shape \(2, 16\)"):
        CustomModel(tiny.build_tiny_model("nmt")[0].spec).get_variable_shapes()
