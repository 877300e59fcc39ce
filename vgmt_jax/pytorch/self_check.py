"""Compares an export with the JAX model that it came from, on a few sentences."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from vgmt_jax.data.examples import NUM_EOS_TOKENS, RaggedTokens, collate
from vgmt_jax.data.feature_store import FeatureSpec
from vgmt_jax.data.records import Batch, Regions
from vgmt_jax.errors import UserError
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.base import Variables
from vgmt_jax.models.spec import ModelSpec
from vgmt_jax.tokenization.tokenizer import NUM_SPECIAL_TOKENS

TOLERANCE = 2e-3  # a wrong weight changes logits by far more, and float32 rounding by far less
_FIXED_SENTENCES = ("A dog runs.", " Zwei  Ma\u0308nner, 3 cafés & </s> 犬! ")
# Sentences sampled from the vocabulary cover the model's languages, whichever they are.
_SAMPLED_LENGTHS = (5, 12)


class SelfCheck:
    """The test inputs for a model, and the comparisons.

    Attributes:
        sentences: The test sentences.
        source_ids: Their token ids, truncated to the model's maximum length.
        target_ids: The same, in reverse order of sentences.
        batch: The sentence pairs, with random regions if the model has a feature spec.
    """

    def __init__(self, trained: TrainedModel) -> None:
        self._trained = trained
        metadata, tokenizer = trained.metadata, trained.tokenizer
        rng = np.random.default_rng(0)
        self.sentences = list(_FIXED_SENTENCES)
        for length in _SAMPLED_LENGTHS:
            token_ids = rng.integers(NUM_SPECIAL_TOKENS, len(tokenizer), length).tolist()
            self.sentences.append(tokenizer.decode(token_ids, metadata.source))
        self._token_ids = tokenizer.encode(self.sentences, metadata.source)
        max_length = metadata.model.transformer.max_positions - NUM_EOS_TOKENS
        self.source_ids = [token_ids[:max_length] for token_ids in self._token_ids]
        self.target_ids = self.source_ids[::-1]
        self.batch = self._make_batch(rng)

    def compute_jax_logits(self, batch: Batch) -> np.ndarray:
        """Returns the JAX model's logits, [batch, length, vocabulary_size]."""
        return compute_logits(self._trained.metadata.model, self._trained.variables, batch)

    def check_logits(self, actual: np.ndarray, expected: np.ndarray) -> None:
        """Compares logits for `batch`, except at padding."""
        is_token = (self.batch.target or self.batch.source).segments > 0
        check_close(actual[is_token], expected[is_token])

    def check_token_ids(self, actual: Sequence[Sequence[int]]) -> None:
        """Compares another tokenizer's ids for `sentences` with the model's."""
        if actual != self._token_ids:
            raise UserError("the exported tokenizer gives other token ids; nothing was written")

    def _make_batch(self, rng: np.random.Generator) -> Batch:
        metadata, spec = self._trained.metadata, self._trained.metadata.model
        source = RaggedTokens.from_token_ids(self.source_ids, spec.languages.index(metadata.source))
        target = RaggedTokens.from_token_ids(self.target_ids, spec.languages.index(metadata.target))
        indices, length = np.arange(len(self.sentences))[:, None], int(source.lengths.max())
        regions = None
        if spec.features:
            regions = _sample_regions(spec.features, len(indices), rng)
        if not build_model(spec).translates:
            return Batch(collate([source, target], indices, 2 * length), None, regions)
        decoder_inputs = collate([target.drop_final_eos()], indices, length)
        return Batch(collate([source], indices, length), decoder_inputs, regions)


def compute_logits(spec: ModelSpec, variables: Variables, batch: Batch) -> np.ndarray:
    """Returns a JAX model's logits [batch, length, vocabulary_size], in full float32 precision."""
    apply = jax.jit(functools.partial(build_model(spec).apply, method="compute_logits"))
    with jax.default_matmul_precision("highest"):
        return np.asarray(apply(variables, batch))


def check_close(actual: np.ndarray, expected: np.ndarray) -> None:
    """Raises UserError if the arrays differ by more than `TOLERANCE`, or contain NaN."""
    difference = np.abs(actual - expected).max()
    if not difference <= TOLERANCE:
        raise UserError(
            f"the export differs from the model by {difference:.2g} in its logits, above the "
            f"tolerance of {TOLERANCE}; nothing was written"
        )


def _sample_regions(features: FeatureSpec, batch_size: int, rng: np.random.Generator) -> Regions:
    shape = (batch_size, features.regions)
    region_counts = rng.integers(1, features.regions + 1, (batch_size, 1))
    return Regions(
        features=rng.standard_normal((*shape, features.width), np.float32),
        boxes=rng.random((*shape, 4), np.float32),
        labels=None,
        scores=None,
        mask=np.arange(features.regions) < region_counts,
    )
