"""Synthetic sentence pairs: monolingual text, translated by earlier stages' models.

The stage's init model translates source sentences (self-training; He et al. 2020). The last model
that was trained in both directions translates target sentences (back-translation; Sennrich et al.
2016).
"""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from vgmt_jax import distributed
from vgmt_jax.data.examples import NUM_EOS_TOKENS, concatenate_examples, make_examples
from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.translator import Translator
from vgmt_jax.experiment import example_cache
from vgmt_jax.experiment.example_cache import EncodedCorpus
from vgmt_jax.experiment.preparation import Stage
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.ops.matmul import Precision

logger = logging.getLogger(__name__)


def add_synthetic_pairs(
    stage: Stage,
    earlier_stages: Sequence[Stage],
    init_model: TrainedModel,
    precision: Precision,
    cache_directory: Path,
) -> Stage:
    """Returns `stage` with a synthetic pair for each of its monolingual sentences.

    Each file's pairs are cached in `cache_directory`, so a resumed run translates none again.
    """
    bidirectional = [earlier for earlier in earlier_stages if earlier.task.layout == "both_ways"]
    backward_model = TrainedModel.load(bidirectional[-1].directory)
    corpora = [stage.train]
    for index, split in enumerate(stage.data.monolingual):
        teacher = init_model if stage.metadata.source in split.text else backward_model
        path = cache_directory / f"{stage.name}-synthetic-{index}"
        fingerprint = f"{teacher.compute_checksum()} {split.compute_checksum()}"
        translate = functools.cache(
            functools.partial(_translate_split, split, stage, teacher, precision)
        )
        is_current = functools.partial(example_cache.is_current, path, fingerprint)
        if not distributed.run_on_main_process(is_current):
            logger.info(f"{stage.name}: translating {len(split):,} sentences of {split.origin}")
            translate()  # on every process, since they share the search
        corpora.append(example_cache.load_or_encode(path, fingerprint, translate))
    train = stage.train._replace(
        examples=concatenate_examples([corpus.examples for corpus in corpora]),
        num_too_long=sum(corpus.num_too_long for corpus in corpora),
    )
    return dataclasses.replace(stage, train=train)


def _translate_split(
    split: Split, stage: Stage, teacher: TrainedModel, precision: Precision
) -> EncodedCorpus:
    """Pairs each sentence with its translation, unless one is longer than any in `stage.train`."""
    max_length = stage.train.examples.get_lengths().max() - NUM_EOS_TOKENS
    fits = np.array([len(ids) <= max_length for ids in split.encode(stage.tokenizer)])
    inputs = split.select(fits)

    metadata = replace(stage.metadata, model=teacher.metadata.model)
    if metadata.target in split.text:  # greedy search suffices: the side to learn is real text
        greedy = replace(metadata.search, beam=1)
        metadata = replace(metadata, source=metadata.target, target=metadata.source, search=greedy)
    translator = Translator(dataclasses.replace(teacher, metadata=metadata), precision=precision)
    text = inputs.text | {metadata.target: translator.translate_split(inputs, warn=False)}

    pairs = dataclasses.replace(
        inputs, text={language: text[language] for language in stage.task.languages}
    )
    examples, num_too_long = make_examples(
        pairs, stage.task.layout, stage.tokenizer, metadata.model.languages, max_length
    )
    return EncodedCorpus(examples, num_too_long + len(split) - len(inputs))
