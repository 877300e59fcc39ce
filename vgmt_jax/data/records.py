"""The typed records of arrays that models take as input. The batch axis is always first."""

from typing import Any, NamedTuple

type Array = Any  # NumPy on the host, JAX on a device
BATCH_AXIS = "batch"  # the named axis over which a step is mapped across devices


class TokenBatch(NamedTuple):
    """Padded sequences of one or more sentences, each `</s> tokens </s>`.

    All fields are int32 [batch, length].

    Attributes:
        tokens: Token ids; `PAD` for padding.
        positions: Each token's position, which restarts at 0 with each sentence.
        languages: Each token's index into the model's languages.
        segments: The example of a packed sequence that each token belongs to, counted from 1;
            0 for padding.
    """

    tokens: Array
    positions: Array
    languages: Array
    segments: Array


class Regions(NamedTuple):
    """The regions of one image per sequence. The image belongs to the sequence's first example.

    Attributes:
        features: [batch, num_regions, width].
        boxes: [batch, num_regions, 4], as ymin, xmin, ymax, xmax in [0, 1].
        labels: [batch, num_regions], indices into `FeatureSpec.labels`.
        scores: [batch, num_regions], the detector's confidence in each label.
        mask: [batch, num_regions], False for padding.
    """

    features: Array
    boxes: Array
    labels: Array
    scores: Array
    mask: Array


class Batch(NamedTuple):
    """The input of one step.

    Attributes:
        source: The encoder's input. For a masked language model, this is all of the text.
        target: The decoder's input, if the objective has one.
        regions: The images' regions, or None for a text-only batch.
    """

    source: TokenBatch
    target: TokenBatch | None = None
    regions: Regions | None = None


class DecodeInputs(NamedTuple):
    """The decoder's input in one step of beam search. A sentence's hypotheses share a cache.

    Attributes:
        tokens: [batch, beam], the last token of each hypothesis.
        positions: [batch], the position of those tokens.
        cache_indices: [batch, beam], where each token's keys and values are written.
        cache_mask: [batch, beam, cache_length], the cache entries that each hypothesis attends
            to, including the one written in this step.
    """

    tokens: Array
    positions: Array
    cache_indices: Array
    cache_mask: Array
