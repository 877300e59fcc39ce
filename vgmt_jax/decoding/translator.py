"""`Translator`: translates and scores raw text with a trained model."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self, get_args

import jax
import msgspec
import numpy as np

from vgmt_jax.data.examples import RaggedTokens, check_lengths
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.image_names import NO_IMAGE
from vgmt_jax.data.splits import MissingImages, Split
from vgmt_jax.decoding import text_checks
from vgmt_jax.decoding.attention import SentenceAttention, compute_sentence_attention
from vgmt_jax.decoding.batching import make_inference_examples
from vgmt_jax.decoding.ensemble import get_primary_member, load_members
from vgmt_jax.decoding.forced import TokenLogProbs, compute_log_probs, compute_token_log_probs
from vgmt_jax.decoding.guidance import NO_GUIDANCE, check_guidance
from vgmt_jax.decoding.image_inputs import Features, Images, resolve_images
from vgmt_jax.decoding.search import Hypothesis, Search
from vgmt_jax.decoding.segments import Candidate, join_candidates, split_into_segments
from vgmt_jax.errors import UserError
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.base import TranslationModel
from vgmt_jax.ops.matmul import Precision, cast_params
from vgmt_jax.paths import as_path
from vgmt_jax.settings import SearchSettings, parse_config
from vgmt_jax.tokenization.sentences import join_sentences


class Translator:
    """A trained model, or an ensemble of several, ready to translate.

    >>> Translator.load("runs/a/model").translate(["A dog runs."])
    ['Ein Hund rennt.']

    Every method takes `sentences`, `images`, `features` and `missing_images` as `translate` does.
    """

    def __init__(
        self,
        *members: TrainedModel,
        search: SearchSettings | None = None,
        precision: Precision = "float32",
        guidance: float = NO_GUIDANCE,
    ) -> None:
        choices = get_args(Precision)
        if precision not in choices:
            raise UserError(f"precision is one of {choices}, not {precision!r}")
        self.members = members
        self.trained = get_primary_member(members)
        self.model = _build_translation_model(self.trained)
        self.metadata, self.tokenizer = self.trained.metadata, self.trained.tokenizer
        self.search = search or members[0].metadata.search
        self.precision = precision
        self._models = tuple(map(_build_translation_model, members))
        check_guidance(guidance, self._models)
        self.guidance = float(guidance)
        variables = [cast_params(member.variables, precision) for member in members]
        self._variables = jax.device_put(variables, jax.local_devices()[0])

    @classmethod
    def load(
        cls,
        directory: str | Path,
        *others: str | Path,
        beam: int | None = None,
        length_penalty: float | None = None,
        precision: Precision = "float32",
        guidance: float = NO_GUIDANCE,
    ) -> Self:
        """Loads a model or an ensemble. The search settings default to the first model's.

        Args:
            directory: A model directory.
            *others: The model directories of the ensemble's other members.
            beam: The beam size; 1 is greedy search.
            length_penalty: The exponent of the length that a log-probability is divided by.
            precision: The dtype of the matmuls with weights during search.
            guidance: The weight of the image in search and scoring: 0 is the model's text-only
                prediction, 1 is the plain model, and more amplifies the difference.
        """
        members = load_members([as_path(path) for path in (directory, *others)])
        settings = msgspec.to_builtins(members[0].metadata.search)
        if beam is not None:
            settings["beam"] = beam
        if length_penalty is not None:
            settings["length_penalty"] = length_penalty
        search = parse_config(settings, SearchSettings, "search")
        return cls(*members, search=search, precision=precision, guidance=guidance)

    def translate(
        self,
        sentences: Iterable[str],
        images: Images = None,
        features: Features = None,
        *,
        missing_images: MissingImages = "error",
    ) -> list[str]:
        """Returns one translation per sentence; a blank sentence gives a blank translation.

        Args:
            sentences: Raw source text.
            images: For each sentence, a name in `features`, a file path, a PIL image, a feature
                array ([regions, width], [side, side, width] or [width]), a `Picture`, or None.
                Arrays may also be stacked into one. A model that takes no images ignores them.
            features: The feature store, or the directory of images, that names refer to.
            missing_images: For a sentence with no image, "error" raises `UserError`, "skip" treats
                the sentence as blank, and "text_only" translates it without an image.
        """
        return self.translate_split(self.make_split(sentences, images, features, missing_images))

    def nbest(
        self,
        sentences: Iterable[str],
        images: Images = None,
        features: Features = None,
        *,
        count: int | None = None,
        missing_images: MissingImages = "error",
    ) -> list[list[Candidate]]:
        """Returns up to `count` (by default the beam size) translations of each, best first."""
        split = self.make_split(sentences, images, features, missing_images)
        return self.nbest_split(split, self.search.beam if count is None else count)

    def score(
        self,
        sentences: Iterable[str],
        translations: Iterable[str],
        images: Images = None,
        features: Features = None,
        *,
        missing_images: MissingImages = "error",
    ) -> list[float | None]:
        """Returns each translation's score, as `nbest` defines it; None for a blank sentence."""
        split = self.make_split(sentences, images, features, missing_images)
        return self.score_split(split, translations)

    def token_log_probs(
        self,
        sentences: Iterable[str],
        translations: Iterable[str],
        images: Images = None,
        features: Features = None,
        *,
        missing_images: MissingImages = "error",
    ) -> list[TokenLogProbs | None]:
        """Returns each translation's tokens and log-probabilities; None for a blank sentence.

        `score` is `log_probs.sum() / len(tokens) ** length_penalty`.
        """
        split = self.make_split(sentences, images, features, missing_images)
        pairs = self._add_targets(split, translations)
        results = compute_token_log_probs(self.members, pairs, self.guidance)
        return _mask_blank_sentences(results, split)

    def attention(
        self,
        sentences: Iterable[str],
        translations: Iterable[str] | None = None,
        images: Images = None,
        features: Features = None,
        *,
        missing_images: MissingImages = "error",
    ) -> list[SentenceAttention | None]:
        """Returns each sentence's labeled attention weights; None for a blank sentence.

        Without `translations`, the decoder is run on the tokens of the model's best hypotheses.
        An ensemble is a `UserError`.
        """
        if len(self.members) > 1:
            raise UserError(
                f"attention needs one model, not an ensemble of {len(self.members)}; load a member"
            )
        split = self.make_split(sentences, images, features, missing_images)
        if translations is None:
            target_ids = [
                [token for nbest in segments if nbest for token in nbest[0].token_ids]
                for segments in self._search_segments(split, None, warn=True)
            ]
        else:
            target_ids = self._add_targets(split, translations).encode(self.tokenizer, 1)
        results = compute_sentence_attention(self.trained, split, target_ids)
        return _mask_blank_sentences(results, split)

    def make_split(
        self,
        sentences: Iterable[str],
        images: Images = None,
        features: Features = None,
        missing: MissingImages = "error",
        *,
        origins: tuple[object, object] = ("input", "images"),
        first_line: int = 1,
    ) -> Split:
        """Builds a source-only split. A sentence that is skipped for lack of an image is blanked.

        `origins` is what messages call the sentences and the images, and `first_line` is the line
        number of the first sentence.
        """
        text = text_checks.list_strings(sentences, "sentences")
        image_indices, store = np.full(len(text), NO_IMAGE), None
        if self.model.sees_pictures:
            is_required = np.array([bool(sentence.strip()) for sentence in text], bool)
            image_indices, store = resolve_images(
                self.trained, images, features, missing, is_required, origins[1]
            )
            if missing == "skip":
                for index in np.flatnonzero(image_indices == NO_IMAGE):
                    text[index] = ""
        lines = np.arange(len(text)) + first_line
        origin = as_path(str(origins[0]))
        return Split(origin, {self.metadata.source: text}, image_indices, lines, store)

    def translate_split(self, split: Split, *, warn: bool = True) -> list[str]:
        """Translates a split. Callers that do so repeatedly, as validation does, unset `warn`."""
        return [
            join_sentences([self._detokenize(nbest)[0].text for nbest in segments if nbest])
            for segments in self._search_segments(split, None, warn=warn)
        ]

    def nbest_split(self, split: Split, count: int, *, warn: bool = True) -> list[list[Candidate]]:
        """Returns up to `count` translations of each sentence of a split, best first."""
        if not 1 <= count <= self.search.beam:
            raise UserError(f"nbest={count} must be between 1 and beam={self.search.beam}")
        return [
            join_candidates([self._detokenize(nbest) for nbest in segments], count)
            for segments in self._search_segments(split, count, warn=warn)
        ]

    def score_split(self, split: Split, translations: Iterable[str]) -> list[float | None]:
        """Returns the score of a translation of each sentence of a split."""
        pairs = self._add_targets(split, translations)
        log_probs, lengths = compute_log_probs(self.members, pairs, self.guidance)
        scores = log_probs / lengths**self.search.length_penalty
        return _mask_blank_sentences(scores.tolist(), split)

    def _add_targets(self, split: Split, translations: Iterable[str]) -> Split:
        targets = text_checks.list_translations(translations, len(split))
        return dataclasses.replace(split, text=split.text | {self.metadata.target: targets})

    def _detokenize(self, hypotheses: Sequence[Hypothesis]) -> list[Candidate]:
        return [
            Candidate(self.tokenizer.decode(token_ids, self.metadata.target), score)
            for token_ids, score in hypotheses
        ]

    def _search_segments(
        self, split: Split, count: int | None, *, warn: bool
    ) -> list[list[list[Hypothesis]]]:
        """Returns, for each line, the `count` best hypotheses of each of its segments.

        A `count` of None returns only the best, whose score may then be NaN.
        """
        max_sentences = min(member.metadata.max_sentences for member in self.members)
        segments, segment_counts = split_into_segments(split, max_sentences)
        source_ids = segments.encode(self.tokenizer)
        max_positions = self.metadata.model.transformer.max_positions
        check_lengths(source_ids, max_positions, segments.origin, segments.line_numbers)
        hypotheses = self._search(source_ids, segments.image_indices, segments.store, count)
        if warn:
            text_checks.warn_about_unseen_characters(segments, source_ids, self.tokenizer)
            text_checks.warn_about_truncation(segments, source_ids, hypotheses, self.model)
        remaining = iter(hypotheses)
        return [list(itertools.islice(remaining, size)) for size in segment_counts]

    def _search(
        self,
        source_ids: Sequence[list[int]],
        image_indices: np.ndarray | None,
        store: FeatureStore | None,
        count: int | None,
    ) -> list[list[Hypothesis]]:
        languages = self.metadata.model.languages
        source = RaggedTokens.from_token_ids(source_ids, languages.index(self.metadata.source))
        if not self.model.sees_pictures:
            image_indices = None
        search = Search(
            self._models,
            self.search,
            languages.index(self.metadata.target),
            num_hypotheses=count or 1,
            normalize=count is not None or self.search.beam > 1,
            guidance=self.guidance,
        )
        examples = make_inference_examples([[source]], image_indices)
        return search.run(self._variables, examples, store)


def _mask_blank_sentences[T](results: Sequence[T], split: Split) -> list[T | None]:
    return [
        result if sentence.strip() else None
        for result, sentence in zip(results, split.source, strict=True)
    ]


def _build_translation_model(trained: TrainedModel) -> TranslationModel:
    model = build_model(trained.metadata.model)
    if not isinstance(model, TranslationModel):
        raise UserError(
            "this model is only pre-trained, and needs fine-tuning before it can translate: "
            "train with --config.finetune.init=<its directory>"
        )
    return model
