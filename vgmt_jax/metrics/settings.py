"""The settings that add optional metrics to an evaluation."""

from vgmt_jax.errors import UserError
from vgmt_jax.metrics.selection import select_metrics
from vgmt_jax.paths import as_path
from vgmt_jax.settings import Settings


class ScoringSettings(Settings, frozen=True):
    """What to compute besides the default metrics. An empty value adds nothing.

    Attributes:
        paraphrases: METEOR's paraphrase table for the target language.
        mlt: A file of ambiguous words for lexical accuracy, or a directory of such files.
        commute: A directory of contrastive pairs.
        metrics: The names of further registered metrics, such as `ter` and `chrf++`.
    """

    paraphrases: str = ""
    mlt: str = ""
    commute: str = ""
    metrics: tuple[str, ...] = ()

    def list_paths(self) -> list[str]:
        """Returns the files and directories that are set."""
        return list(self._get_paths().values())

    def check(self) -> None:
        """Raises a `UserError` for an unknown metric or a missing file, before any work starts."""
        select_metrics(self.metrics)
        for key, path in self._get_paths().items():
            if not as_path(path).exists():
                raise UserError(f"{path}: no such file or directory, for scoring.{key}")

    def _get_paths(self) -> dict[str, str]:
        paths = {"paraphrases": self.paraphrases, "mlt": self.mlt, "commute": self.commute}
        return {key: path for key, path in paths.items() if path}
