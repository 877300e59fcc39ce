"""Tests of exporting a plugin's architecture with its PyTorch port."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import tiny
from tests.pytorch.test_export import WITHOUT_JAX, make_random_model
from vgmt_jax.errors import UserError
from vgmt_jax.pytorch.export import export
from vgmt_jax.pytorch.self_check import SelfCheck
from vgmt_jax.registry import ARCHITECTURES, TORCH_MODELS, load_plugin
from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer

pytestmark = pytest.mark.slow

VOCABULARY_FILE = Path(__file__).parents[1] / "fixtures/v1/mmt/vocabulary.model"

# Its submodules have names that also occur in the Transformer, or that look like a list's.
FUSION_ARCHITECTURE = """
import flax.linen as nn
import jax.numpy as jnp

from vgmt_jax.models.base import TranslationModel
from vgmt_jax.models.layers import Attention, DecoderLayer, EncoderLayer, Linear, make_segment_mask
from vgmt_jax.models.transformer import Decoder, Encoder
from vgmt_jax.registry import register_architecture
from vgmt_jax.settings import Settings


class Options(Settings, frozen=True):
    strength: float = 1.0


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Linear(16, name="x_1")(x) * self.param("scale", nn.initializers.ones, 16)
        return nn.LayerNorm(epsilon=0.1, name="final_norm")(x)


class Gated:
    def apply_feed_forward(self, x, rng):
        return super().apply_feed_forward(x * nn.sigmoid(self.cross_attention_gate(x)), rng)


class GatedEncoderLayer(Gated, EncoderLayer):
    def setup(self):
        super().setup()
        self.cross_attention_gate = Linear(1)


class GatedDecoderLayer(Gated, DecoderLayer):
    def setup(self):
        super().setup()
        self.cross_attention_gate = Linear(1)


class GatedEncoder(Encoder):
    layer_type = GatedEncoderLayer


class GatedDecoder(Decoder):
    layer_type = GatedDecoderLayer


@register_architecture("fusion")
class Fusion(TranslationModel):
    sees_pictures = True
    options_type = Options
    encoder_type = GatedEncoder
    decoder_type = GatedDecoder

    def setup(self):
        super().setup()
        self.projector = Linear(16)
        self.cross_attention = Attention(self.spec.transformer)
        self.blocks = [Block(), Block()]

    def encode(self, source, regions, rng):
        text = self.encoder(self.embed(source, rng), rng)
        visual = self.projector(regions.features.astype(jnp.float32))
        mask = make_segment_mask(jnp.ones_like(text.segments), regions.mask.astype(jnp.int32))
        context = self.cross_attention.project_key_values(visual)
        x = self.cross_attention(text.vectors, context, mask, rng)
        for block in self.blocks:
            x = block(x)
        return text._replace(vectors=text.vectors + self.options.strength * x)
"""
FUSION_BLOCK = """
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.x_1 = nn.Linear(16, 16)
        self.scale = nn.Parameter(torch.ones(16))
        self.final_norm = nn.LayerNorm(16, eps=0.1)

    def forward(self, x):
        return self.final_norm(self.x_1(x) * self.scale)
"""
FUSION_PORT = """
from torch import nn

import vgmt_jax
from fusion_block import Block
from vgmt_jax.pytorch.modules.layers import Attention, DecoderLayer, EncoderLayer
from vgmt_jax.pytorch.modules.modeling_nmt import VgmtTranslator


class Gated:
    def add_parts(self, config):
        self.cross_attention_gate = nn.Linear(config.d_model, 1)

    def apply_feed_forward(self, x):
        return super().apply_feed_forward(x * self.cross_attention_gate(x).sigmoid())


class GatedEncoderLayer(Gated, EncoderLayer):
    pass


class GatedDecoderLayer(Gated, DecoderLayer):
    pass


@vgmt_jax.register_torch_model("fusion")
class FusionPort(VgmtTranslator):
    encoder_layer_type = GatedEncoderLayer
    decoder_layer_type = GatedDecoderLayer

    def add_parts(self, config):
        self.projector = nn.Linear(config.feature_width, config.d_model)
        self.cross_attention = Attention(config)
        self.blocks = nn.Sequential(Block(), Block())

    def encode(self, ids, mask, regions):
        text = self.encode_words(ids, mask)
        x = self.cross_attention(text, self.projector(regions.features), regions.mask)
        return text + self.config.options["strength"] * self.blocks(x), mask
"""
# It has exactly the weights of its parent, which the stock formats can express.
SCALED_ARCHITECTURE = """
from vgmt_jax.models.architectures.nmt import NMTModel
from vgmt_jax.registry import register_architecture

FACTOR = 1.5


@register_architecture("scaled")
class Scaled(NMTModel):
    def encode(self, source, regions, rng):
        text = super().encode(source, regions, rng)
        return text._replace(vectors=FACTOR * text.vectors)
"""
SCALED_PORT = """
from vgmt_jax.pytorch.modules.modeling_nmt import VgmtTranslator
from vgmt_jax.registry import register_torch_model


@register_torch_model("scaled")
class ScaledPort(VgmtTranslator):
    def encode(self, ids, mask, regions):
        return FACTOR * self.encode_words(ids, mask), mask
"""
POOLED_ARCHITECTURE = """
from vgmt_jax.models.architectures.multimodal_attention import MultimodalAttention
from vgmt_jax.registry import register_architecture


@register_architecture("pooled")
class Pooled(MultimodalAttention):
    pass
"""
# The form that `vgmt_jax/pytorch/modules` accepts: relative imports, a config class and `MODEL`.
POOLED_PORT = """
from .modeling_nmt import Regions, VgmtTranslator
from .modeling_parts import Aggregation, VgmtConfig, masked_mean


class PooledConfig(VgmtConfig):
    model_type = "my_pooled"


class PooledPort(VgmtTranslator):
    config_class = PooledConfig
    sees_pictures = True

    def add_parts(self, config):
        self.aggregation = Aggregation(config, config.feature_width)

    def encode(self, ids, mask, regions: Regions):
        return self.aggregation(self.encode_words(ids, mask), mask, regions.features, regions.mask)


MODEL = PooledPort
"""
CHECK_EXPORTS = """
import numpy as np, torch, transformers

for directory in sys.argv[1:]:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory, trust_remote_code=True)
    inputs = torch.load(f"{directory}/../inputs.pt")
    np.save(f"{directory}/../logits.npy", model(**inputs).logits.detach().numpy())
    del inputs["decoder_input_ids"]
    cached, uncached = (model.generate(**inputs, max_length=6, use_cache=c) for c in (True, False))
    assert torch.equal(cached, uncached)
    print(type(model).__name__, model.config.model_type)
"""


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    """A directory whose modules and registered classes are removed after the test."""
    for registry in (ARCHITECTURES, TORCH_MODELS):
        registry.list_names()
        monkeypatch.setattr(registry, "_classes", dict(registry._classes))
    directory = tmp_path / "plugin"
    directory.mkdir()
    monkeypatch.syspath_prepend(directory)
    yield directory
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]
    tiny.build_tiny_model.cache_clear()


def load_files(directory, **sources):
    """Writes Python files, and loads the first as a plugin."""
    for name, source in sources.items():
        (directory / f"{name}.py").write_text(source)
    importlib.invalidate_caches()
    load_plugin(directory / f"{next(iter(sources))}.py")


def save_model(directory, architecture, shape="default", **options):
    tokenizer = SentencePieceTokenizer.load(VOCABULARY_FILE)
    trained = make_random_model(architecture, shape, tokenizer, **options)
    trained.save(directory / "model")
    return trained


def test_plugin_exports_run_without_jax(plugin_directory, tmp_path, monkeypatch):
    """Covers a port beside its architecture, one in the same file, and one with `MODEL`."""
    import torch
    import transformers

    from vgmt_jax.pytorch import modules
    from vgmt_jax.pytorch.transformers_export import make_torch_inputs

    sources = {"modeling_fusion": FUSION_PORT, "fusion_block": FUSION_BLOCK}
    load_files(plugin_directory, fusion=FUSION_ARCHITECTURE, **sources)
    load_files(plugin_directory, scaled=SCALED_ARCHITECTURE + SCALED_PORT)
    load_files(plugin_directory, pooled=POOLED_ARCHITECTURE)
    assert "modeling_fusion" not in sys.modules
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules/modeling_pooled.py").write_text(POOLED_PORT)
    monkeypatch.setattr(modules, "__path__", [*modules.__path__, str(tmp_path / "modules")])
    monkeypatch.setattr(TORCH_MODELS, "_is_discovered", False)

    verbosity, checks = transformers.logging.get_verbosity(), {}
    for name, options in (("fusion", {"strength": 0.5}), ("scaled", {}), ("pooled", {})):
        checks[name] = SelfCheck(save_model(tmp_path / name, name, **options))
        export(f"{tmp_path}/{name}/model", f"{tmp_path}/{name}/export")
        torch.save(make_torch_inputs(checks[name].batch), tmp_path / name / "inputs.pt")
    assert transformers.logging.get_verbosity() == verbosity

    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "cache"))
    command = [sys.executable, "-c", WITHOUT_JAX + CHECK_EXPORTS]
    command += [f"{tmp_path}/{name}/export" for name in checks]
    stdout = subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL, cwd=tmp_path)
    assert stdout.splitlines() == [
        "FusionPort vgmt_fusion",
        "ScaledPort vgmt_scaled",
        "PooledPort my_pooled",
    ]
    for name, check in checks.items():
        is_token = check.batch.target.segments > 0
        expected = check.compute_jax_logits(check.batch)[is_token]
        tiny.assert_close(np.load(tmp_path / name / "logits.npy")[is_token], expected, 1e-4)
    config = json.loads((tmp_path / "fusion/export/config.json").read_text())
    assert config["options"] == {"strength": 0.5}


def test_replaced_layers_support_post_norm(plugin_directory, tmp_path):
    sources = {"modeling_fusion": FUSION_PORT, "fusion_block": FUSION_BLOCK}
    load_files(plugin_directory, fusion=FUSION_ARCHITECTURE, **sources)
    save_model(tmp_path, "fusion", "paper")
    export(tmp_path / "model", tmp_path / "export")
    assert (tmp_path / "export/modeling_fusion.py").is_file()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self.projector =", "self.other =", r"lacks projector\.\w+, .* and has other\.weight"),
        ("(Block(), Block())", "(Block())", r"lacks blocks_1\."),
        ("(Block(), Block())", "(Block(), Block(), Block())", r"has blocks\.2\.scale"),
        ("config.feature_width", "5", r"projector\.weight has shape \(16, 5\) .* \(16, 12\)"),
        ("@vgmt_jax.register", "#", "modeling_fusion.py: registers no port of 'fusion'"),
        ("Port(VgmtTranslator)", "Port(nn.Module)", "must subclass VgmtTranslator"),
    ],
)
def test_convert_to_torch_names_error_in_port(plugin_directory, old, new, message):
    from vgmt_jax.pytorch.transformers_models import convert_to_torch

    sources = {"modeling_fusion": FUSION_PORT.replace(old, new), "fusion_block": FUSION_BLOCK}
    load_files(plugin_directory, fusion=FUSION_ARCHITECTURE, **sources)
    trained = make_random_model("fusion", "default")
    with pytest.raises(UserError, match=message) as error:
        convert_to_torch(trained.metadata, trained.variables)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("format_name", "shape", "message"),
    [
        ("transformers", "default", r"no PyTorch port; write \S+/plugin/modeling_scaled\.py"),
        ("ctranslate2", "default", "not architecture 'scaled'"),
        ("vtlm", "paper", "no scaled architecture"),
    ],
)
def test_export_rejects_stock_format_for_subclass(
    plugin_directory, tmp_path, format_name, shape, message
):
    load_files(plugin_directory, scaled=SCALED_ARCHITECTURE)
    save_model(tmp_path, "scaled", shape)
    with pytest.raises(UserError, match=message):
        export(tmp_path / "model", tmp_path / "export", format_name)
    assert not (tmp_path / "export").exists()


def test_copy_class_source_rejects_dependency_on_jax_code(plugin_directory):
    from vgmt_jax.pytorch.standalone_code import copy_class_source

    port = SCALED_PORT.replace("FACTOR", "Scaled.factor")
    load_files(plugin_directory, scaled=SCALED_ARCHITECTURE + port)
    with pytest.raises(UserError, match=r"scaled\.py, line 2: .*NMTModel.*move the port to its"):
        copy_class_source(TORCH_MODELS.get("scaled"))


def test_find_port_imports_from_package_of_architecture(plugin_directory):
    from vgmt_jax.pytorch.ports import find_port
    from vgmt_jax.pytorch.standalone_code import copy_class_source

    package = plugin_directory / "scaled_package"
    package.mkdir()
    port = "from . import FACTOR\n" + SCALED_PORT
    load_files(package, __init__=SCALED_ARCHITECTURE, modeling_scaled=port)
    sources = copy_class_source(find_port("scaled"))
    assert sources["modeling_scaled"].startswith("from .scaled_package import FACTOR\n")
    assert sources["scaled_package"] == "FACTOR = 1.5\n"


def test_ctranslate2_export_does_not_need_torch(tmp_path):
    save_model(tmp_path, "nmt")
    flags = [f"--model={tmp_path}/model", f"--output={tmp_path}/export", "--format=ctranslate2"]
    command = tiny.make_command("sys.modules.update(torch=None, transformers=None)")
    subprocess.run([*command, "export", *flags], check=True)
    assert (tmp_path / "export/model.bin").is_file()
