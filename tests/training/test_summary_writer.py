import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from vgmt_jax.training.summary_writer import open_summary_writer


def test_summary_writer_writes_scalars_that_tensorboard_reads_across_restarts(tmp_path):
    for step in (1, 2):
        with open_summary_writer(tmp_path) as writer:
            writer.write_scalars(step, {"train/loss": step / 4, "val/bleu": 30.0})
    events = EventAccumulator(str(tmp_path)).Reload()
    assert set(events.PluginTagToContent("scalars")) == {"train/loss", "val/bleu"}
    points = [(e.step, make_ndarray(e.tensor_proto).item()) for e in events.Tensors("train/loss")]
    assert points == [(1, 0.25), (2, 0.5)]


@pytest.mark.slow
def test_training_imports_neither_tensorflow_nor_torch(tmp_path):
    program = f"""
import pathlib, sys
from vgmt_jax.training import trainer
with trainer.open_summary_writer(pathlib.Path({str(tmp_path)!r})) as writer:
    writer.write_scalars(1, dict(loss=1.0))
assert not set(sys.modules).intersection(["tensorflow", "torch"])
"""
    subprocess.run([sys.executable, "-c", program], check=True)
