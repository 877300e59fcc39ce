import jax
import msgspec
import numpy as np
import pytest

from tests import tiny
from vgmt_jax.errors import UserError
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.architectures.nmt import NMTModel
from vgmt_jax.models.spec import ModelSpec, TransformerSettings
from vgmt_jax.registry import ARCHITECTURES
from vgmt_jax.settings import Settings


class GateOptions(Settings, frozen=True):
    bias: float = 0.0


class NestedOptions(Settings, frozen=True):
    gate: GateOptions = GateOptions()
    widths: tuple[int, ...] = ()
    names: list[str] = []  # unhashable


class UndeclaredModel(NMTModel):
    options_type = NestedOptions


class DeclaredModel(NMTModel):
    options: NestedOptions
    options_type = NestedOptions


def make_spec(options):
    return ModelSpec("custom", TransformerSettings(), 40, ("de", "en", "img"), None, options)


@pytest.mark.parametrize("model_type", [UndeclaredModel, DeclaredModel])
def test_build_model_parses_nested_options(model_type, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES._classes, "custom", model_type)
    spec = make_spec({"gate": {"bias": 2.0}, "widths": (3, 4), "names": ["a"]})
    model = build_model(spec)
    assert model.options == NestedOptions(GateOptions(2.0), (3, 4), ["a"])
    assert model.bind({}).options == model.options
    assert len({model, build_model(spec), build_model(make_spec({}))}) == 2
    with pytest.raises(UserError, match=r"config\.options\.custom\.gate\.bias"):
        build_model(make_spec({"gate": {"bias": "high"}}))


def test_build_model_rejects_class_that_is_not_a_model(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES._classes, "custom", dict)
    with pytest.raises(UserError, match="must subclass TranslationModel"):
        build_model(make_spec({}))


def test_model_spec_equals_its_stored_copy():
    spec = make_spec({"gate": GateOptions(2.0), "widths": (3, 4), "seed": None})
    stored = msgspec.json.decode(msgspec.json.encode(spec), type=ModelSpec)
    assert stored == spec
    assert hash(stored) == hash(spec)


def test_zero_imagination_zeroes_imagined_tokens():
    model, variables = tiny.build_tiny_model("imagit")
    source = tiny.make_batch(2).source
    imagine = jax.jit(lambda variables: model.bind(variables).imagine(source, None).tokens)
    assert not np.any(imagine(model.zero_imagination(variables)))
    assert np.all(imagine(variables))
