import dataclasses
import json

import msgspec
import pytest

from vgmt_jax.errors import UserError
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.registry import ARCHITECTURES


def test_trained_model_records_plugin_and_names_it_when_missing(samples, tmp_path, monkeypatch):
    trained, replace = TrainedModel.load(str(samples / "mmt")), msgspec.structs.replace
    spec = replace(trained.metadata.model, architecture="from_plugin")
    trained = dataclasses.replace(trained, metadata=replace(trained.metadata, model=spec))

    class PluginModel(ARCHITECTURES.get("mmt")):
        pass

    with monkeypatch.context() as patch:
        patch.setitem(ARCHITECTURES._classes, "from_plugin", PluginModel)
        trained.save(str(tmp_path))
        assert TrainedModel.load(tmp_path).compute_checksum() == trained.compute_checksum()
    assert json.loads((tmp_path / "model.json").read_text())["plugin"] == __name__
    with pytest.raises(UserError, match=f"{tmp_path}: .* give --plugin={__name__}"):
        TrainedModel.load(tmp_path)
