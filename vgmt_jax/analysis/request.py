"""What to analyze a model on: the options that a caller gives, and the request that is stored."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

import msgspec

from vgmt_jax.data.mentions import MentionFiles
from vgmt_jax.data.splits import MissingImages
from vgmt_jax.errors import UserError
from vgmt_jax.metrics.settings import ScoringSettings
from vgmt_jax.settings import Settings, parse_config


class AnalysisOptions(TypedDict, total=False):
    """The keyword arguments of `analyze` and `write_report`, named as the commands' flags.

    Attributes:
        data: Multi30k, or a corpus directory.
        features: The feature store.
        missing_images: What to do with a sentence whose image is not in `features`.
        split: The split to analyze; by default, the first test set.
        pool: Further splits, separated by commas, for the tests with wrong images that decide the
            verdict.
        metrics: The names of metrics to add to the default ones.
        paraphrases: METEOR's paraphrase table for the target language.
        mlt: A file of ambiguous words for lexical accuracy, or a directory of such files.
        commute: A directory of contrastive pairs.
        masking: A directory of color and entity positions.
        entities: A directory of Flickr30k Entities sentences.
        words: A file that lists the words that are entities.
        line: The line number, from 1, of the sentence for word attention.
        word: The source words for word attention, separated by commas.
    """

    data: str | Path
    features: str | Path
    missing_images: MissingImages
    split: str
    pool: str
    metrics: Sequence[str]
    paraphrases: str | Path
    mlt: str | Path
    commute: str | Path
    masking: str | Path
    entities: str | Path
    words: str | Path
    line: int
    word: str


class AnalysisRequest(Settings, frozen=True):
    """`AnalysisOptions` as `analysis/*.json` stores them. An empty value or 0 is not set."""

    data: str
    features: str = ""
    missing_images: MissingImages = "error"
    split: str = ""
    scoring: ScoringSettings = ScoringSettings()
    mention_files: MentionFiles = MentionFiles()
    line: int = 0
    word: str = ""
    pool: str = ""

    def apply_options(self, options: AnalysisOptions) -> AnalysisRequest:
        """Returns a copy with each option that is not empty in place of its field."""
        fields = msgspec.to_builtins(self)
        for name, value in options.items():
            if name not in AnalysisOptions.__optional_keys__:
                choices = ", ".join(sorted(AnalysisOptions.__optional_keys__))
                raise UserError(f"unknown analysis option {name!r}; choose from {choices}")
            if not value:
                continue
            groups = (fields["scoring"], fields["mention_files"], fields)
            group = next(group for group in groups if name in group)
            group[name] = value if isinstance(value, int | list | tuple) else str(value)
        return parse_config(fields, AnalysisRequest, "options")

    def list_paths(self) -> list[str]:
        """Returns the files and directories that are set. `data` may be a TFDS name."""
        mention_paths = msgspec.structs.astuple(self.mention_files)
        paths = [self.data, self.features, *self.scoring.list_paths(), *mention_paths]
        return [path for path in paths if path]


def select_options(values: Mapping[str, Any]) -> AnalysisOptions:
    """Returns the entries of `values`, such as parsed flags, that are analysis options."""
    names = AnalysisOptions.__optional_keys__
    return cast(AnalysisOptions, {name: values[name] for name in values if name in names})
