"""Benchmarks a large job on generated data, which it deletes afterward.

python -m tools.scale_benchmark stream --gigabytes=20     # reading a large feature store
python -m tools.scale_benchmark prepare --pairs=3000000   # preparing a corpus, and resuming
"""

import argparse
import itertools
import json
import math
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from vgmt_jax import runtime, storage
from vgmt_jax.data import block_order, feature_store
from vgmt_jax.data.examples import Examples, RaggedTokens
from vgmt_jax.data.feature_store import FeatureSpec, FeatureStore, Manifest
from vgmt_jax.data.sampler import BatchSampler
from vgmt_jax.text_files import encode_lines

_RNG = np.random.default_rng(0)
_SHARD_SIZE = 1024  # images
_BATCH_SIZE = 64
_EPOCH_COUNT = 3
_LEXICON_SIZE = 300_000  # distinct words per language
_VALIDATION_SIZE = 200  # pairs


def get_image_name(index: int) -> str:
    """Returns a name of the form that `vgmt fetch` writes."""
    return f"train-{index // 1000:05d}/train-{index:08d}.jpg"


def write_random_store(directory: Path, spec: FeatureSpec, image_count: int) -> None:
    """Writes copies of one random shard, which is faster than adding each image."""
    required_bytes = 1.2 * image_count * spec.record.itemsize
    if shutil.disk_usage(directory.parent).free < required_bytes:
        sys.exit(f"{directory.parent}: needs {required_bytes / 1e9:.1f} GB of free space")
    records = np.zeros(_SHARD_SIZE, spec.record)
    records["features"] = _RNG.standard_normal(records["features"].shape, np.float32)
    records["count"], records["scores"] = spec.regions, 1
    directory.mkdir()
    shard_count = math.ceil(image_count / _SHARD_SIZE)
    for shard_index in range(shard_count):
        records.tofile(directory / f"shard-{shard_index:05d}.bin")
        start = shard_index * _SHARD_SIZE
        names = [get_image_name(index) for index in range(start, start + _SHARD_SIZE)]
        (directory / f"shard-{shard_index:05d}.json").write_text(json.dumps(names))
    manifest = Manifest(feature_store.FORMAT_VERSION, spec, True, (_SHARD_SIZE,) * shard_count)
    storage.write_json(directory / feature_store.MANIFEST_FILE, manifest)


def sample_caption_lengths(count: int) -> np.ndarray:
    """Samples lengths in words: about 10 on average, with a long tail."""
    return _RNG.gamma(5, 2, count).astype(int) + 1


def sample_sentences(lengths: np.ndarray) -> list[str]:
    """Samples a lexicon of pseudowords, then sentences of `lengths` words by Zipf's law."""
    letters = itertools.product("bdfghklmnprstvwz", "aeiou", ("", "n", "r"))
    syllables = ["".join(syllable) for syllable in letters]
    syllable_counts = np.sort(_RNG.binomial(4, 0.5, _LEXICON_SIZE) + 1)
    spellings = _RNG.choice(syllables, (_LEXICON_SIZE, 5)).tolist()
    words = [
        "".join(spelling[:count])
        for spelling, count in zip(spellings, syllable_counts, strict=True)
    ]
    frequencies = 1 / np.arange(1, _LEXICON_SIZE + 1)
    word_indices = _RNG.choice(_LEXICON_SIZE, lengths.sum(), p=frequencies / frequencies.sum())
    text = np.array(words, object)[word_indices]
    offsets = [0, *lengths.cumsum().tolist()]
    return [" ".join(text[start:stop]) for start, stop in itertools.pairwise(offsets)]


def write_random_corpus(directory: Path, pair_count: int) -> None:
    """Writes `train` and `val` splits in which each pair has an image."""
    line_count = pair_count + _VALIDATION_SIZE
    lengths = sample_caption_lengths(line_count)
    lines_by_suffix = {
        "images": [get_image_name(index % pair_count) for index in range(line_count)],
        "en": sample_sentences(lengths),
        "de": sample_sentences(lengths),
    }
    for suffix, lines in lines_by_suffix.items():
        (directory / f"train.{suffix}").write_bytes(encode_lines(lines[:pair_count]))
        (directory / f"val.{suffix}").write_bytes(encode_lines(lines[pair_count:]))


def benchmark_streaming(directory: Path, gigabytes: float) -> None:
    """Prints each epoch's read throughput, for features shaped like those of the VTLM thesis."""
    from vgmt_jax.data.feature_pipeline import stream_batches

    runtime.configure_allocator()
    spec = FeatureSpec("generated", width=1536, regions=36)
    record_bytes = spec.record.itemsize
    write_random_store(directory / "features", spec, int(gigabytes * 1e9 / record_bytes))
    store = FeatureStore(directory / "features")
    image_count = len(store.names)
    token_ids = ([20] * length for length in sample_caption_lengths(image_count))
    text = RaggedTokens.from_token_ids(token_ids, 0)
    examples = Examples(((text, text),), np.arange(image_count))
    block_length = block_order.compute_block_length(image_count, record_bytes, _BATCH_SIZE)
    sampler = BatchSampler(examples, _BATCH_SIZE, 0, pack=True, block_length=block_length)
    for epoch in range(_EPOCH_COUNT):
        steps = range(epoch * sampler.steps_per_epoch, (epoch + 1) * sampler.steps_per_epoch)
        start_time = time.monotonic()
        batches = stream_batches(sampler, store, steps)
        read_count = sum(batch.regions.mask[:, 0].sum() for batch in batches)
        read_gigabytes = read_count * record_bytes / 1e9
        throughput = read_gigabytes / (time.monotonic() - start_time)
        peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(
            f"epoch {epoch + 1}: {read_gigabytes:.1f} GB at {throughput:.2f} GB/s; "
            f"peak memory {peak_gigabytes:.2f} GB"
        )


def benchmark_preparation(directory: Path, pair_count: int) -> None:
    """Prints the time to start vTLM pre-training, and to resume it about eight epochs later."""
    spec = FeatureSpec("generated", width=128, regions=6, labels=("object",))
    write_random_store(directory / "features", spec, pair_count)
    with ProcessPoolExecutor(1) as pool:  # the runs would inherit this process's peak memory
        pool.submit(write_random_corpus, directory, pair_count).result()
    time_training(directory, 1, "first run", log_marker="pretrain: vtlm for")

    # Renumbering the first checkpoint avoids training for those epochs.
    checkpoints, step = directory / "run/checkpoints/pretrain", pair_count // 16 + 1
    progress_path = (checkpoints / "1").rename(checkpoints / str(step)) / "progress/metadata"
    progress_path.write_text(json.dumps(json.loads(progress_path.read_text()) | {"step": step}))
    run_record = (directory / "run/run.json").read_bytes()
    for title in ("resumed", "resumed with a warm compilation cache"):
        time_training(directory, step + 1, title, log_marker=f"{step + 1}/{step + 1}")
        shutil.rmtree(checkpoints / str(step + 1))
        (directory / "run/run.json").write_bytes(run_record)


def time_training(directory: Path, max_steps: int, title: str, log_marker: str) -> None:
    """Runs `vgmt train`, and prints its peak memory and the time until it logs `log_marker`."""
    command = [
        *(sys.executable, "-m", "vgmt_jax.main"),
        "--config=vtlm",
        f"--workdir={directory}/run",
        f"--config.data.dir={directory}",
        f"--config.data.features={directory}/features",
        "--config.stages=pretrain",
        f"--config.train.max_steps={max_steps}",
    ]
    start_time = time.monotonic()
    process = subprocess.Popen(command, stderr=subprocess.PIPE)
    log = [(time.monotonic() - start_time, line.decode()) for line in process.stderr]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("".join(line for _, line in log))
    seconds = next(elapsed for elapsed, line in log if log_marker in line)
    peak_gigabytes = usage.ru_maxrss / 1e6
    print(f"{title}: {seconds:.0f} s to {log_marker!r}; peak memory {peak_gigabytes:.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=("stream", "prepare"))
    parser.add_argument("--gigabytes", type=float, default=20, help="the store size, for stream")
    parser.add_argument("--pairs", type=int, default=3_000_000, help="the corpus size, for prepare")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if flags.job == "stream":
            benchmark_streaming(Path(scratch), flags.gigabytes)
        else:
            benchmark_preparation(Path(scratch), flags.pairs)


if __name__ == "__main__":
    main()
