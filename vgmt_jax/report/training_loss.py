"""Reads a stage's translation loss in training from its TensorBoard event files."""

from collections.abc import Iterator
from pathlib import Path

from tensorboard.compat.proto import event_pb2
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.util.tensor_util import make_ndarray

_LOSS_TAG = "train/translation_loss"
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4


def read_training_loss(directory: Path) -> dict[int, float]:
    """Returns the loss by step, in order. A resumed run's values replace those that it repeats."""
    losses = {}
    for path in sorted(directory.glob("events.out.tfevents.*")):
        for payload in _iterate_records(path.read_bytes()):
            event = event_pb2.Event.FromString(payload)
            for value in event.summary.value:
                if value.tag == _LOSS_TAG and value.HasField("tensor"):
                    losses[event.step] = float(make_ndarray(value.tensor))
    return dict(sorted(losses.items()))


def _iterate_records(content: bytes) -> Iterator[bytes]:
    """Yields the payloads of a TFRecord file, up to any record that a killed run left partial."""
    offset = 0
    while offset < len(content):
        start = offset + _LENGTH_BYTES + _CHECKSUM_BYTES
        stop = start + int.from_bytes(content[offset : offset + _LENGTH_BYTES], "little")
        payload, offset = content[start:stop], stop + _CHECKSUM_BYTES
        if content[stop:offset] != masked_crc32c(payload).to_bytes(_CHECKSUM_BYTES, "little"):
            return
        yield payload
