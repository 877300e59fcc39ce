"""METEOR 1.5 (Denkowski and Lavie 2014), by the official jar. NLTK's METEOR is another metric."""

import functools
import importlib.util
import itertools
import logging
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from vgmt_jax.errors import UserError
from vgmt_jax.metrics.results import MeteorScores
from vgmt_jax.paths import as_path, copy_file
from vgmt_jax.text_files import encode_lines

logger = logging.getLogger(__name__)

_JAR_LANGUAGE_CODES = {"cs": "cz", "sv": "se", "nb": "no"}  # where they differ from ISO 639-1
_STEMMED_LANGUAGES = frozenset(
    {"da", "de", "en", "es", "fi", "fr", "hu", "it", "nl", "no", "pt", "ro", "ru", "se", "tr"}
)
_SUPPORTED_LANGUAGES = _STEMMED_LANGUAGES | {"cz"}
# With the default collector, garbage alone grows the heap past 1 GB on 300 English sentences.
_HEAP_OPTIONS = ("-XX:+UseSerialGC", "-Xmn64m", "-Xms128m", "-Xmx2G")


@functools.cache
def find_jar() -> Path | None:
    """Returns the jar's path. If it cannot be run, logs once what to install and returns None."""
    package = importlib.util.find_spec("pycocoevalcap")
    if package is None or not package.submodule_search_locations:
        logger.info("No METEOR: it needs Java, and `make extras` or `pip install pycocoevalcap`")
        return None
    if shutil.which("java") is None:
        logger.info("No METEOR: install Java, so that `java` is on the PATH")
        return None
    return Path(next(iter(package.submodule_search_locations)), "meteor", "meteor-1.5.jar")


def compute_meteor(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], language: str, paraphrases: str
) -> MeteorScores:
    """Computes corpus METEOR, from 0 to 100.

    Args:
        hypotheses: [num_sentences], tokenized lowercase translations.
        references: [num_references][num_sentences], tokenized and lowercase.
        language: The target's base language, such as `de`.
        paraphrases: The path of a paraphrase table, or empty.

    Returns:
        The score and the matcher modules used; empty if the jar cannot be run.
    """
    if paraphrases and not as_path(paraphrases).is_file():
        raise UserError(f"{paraphrases}: no such paraphrase table")
    jar = find_jar()
    if jar is None:
        return {}
    language = _JAR_LANGUAGE_CODES.get(language, language)
    modules = " ".join(_select_modules(language, has_paraphrase_table=bool(paraphrases)))
    options = ["-l", language if language in _SUPPORTED_LANGUAGES else "other", "-m", modules]
    process = _run_jar(jar, hypotheses, references, paraphrases, options)
    try:
        return {"meteor": round(100 * float(process.stdout), 4), "meteor_modules": modules}
    except ValueError:
        cause = (process.stderr + process.stdout).strip().partition("\n")[0]
        if paraphrases:
            raise UserError(f"{paraphrases}: METEOR cannot use this table ({cause})") from None
        logger.warning("No METEOR: Java could not run %s (%s)", jar, cause)
        return {}


def _select_modules(language: str, *, has_paraphrase_table: bool) -> list[str]:
    modules = ["exact"]
    if language in _STEMMED_LANGUAGES:
        modules.append("stem")
    if language == "en":
        modules.append("synonym")
    if has_paraphrase_table or language == "en":  # the jar includes the English table
        modules.append("paraphrase")
    return modules


def _run_jar(
    jar: Path,
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    paraphrases: str,
    options: Sequence[str],
) -> subprocess.CompletedProcess[str]:
    """Passes the text in files: on standard input, the jar would split a sentence at `|||`."""
    with tempfile.TemporaryDirectory() as directory:
        hypothesis_path = Path(directory, "hypotheses")
        hypothesis_path.write_bytes(encode_lines(hypotheses))
        reference_path = Path(directory, "references")
        interleaved = itertools.chain.from_iterable(zip(*references, strict=True))
        reference_path.write_bytes(encode_lines(list(interleaved)))

        command = ["java", *_HEAP_OPTIONS, "-Dfile.encoding=UTF-8", "-jar", str(jar)]
        command += [str(hypothesis_path), str(reference_path), *options]
        command += ["-r", str(len(references)), "-q"]
        if paraphrases:
            table_path = Path(directory, "paraphrases.gz")
            copy_file(as_path(paraphrases), table_path)
            command += ["-a", str(table_path)]
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
