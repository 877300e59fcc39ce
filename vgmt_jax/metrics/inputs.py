"""Reads and aligns the arguments of `compute_scores`, which are lists of sentences or files."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vgmt_jax.errors import UserError
from vgmt_jax.paths import as_path
from vgmt_jax.text_files import align_lines, read_lines

type Sentences = Sequence[str] | str | Path  # the sentences, or a file with one per line


class _Input(NamedTuple):
    origin: str  # the file, or else the argument's name
    sentences: list[str]
    is_file: bool


def read_scoring_inputs(
    systems: dict[str, Sentences], references: Sentences | Sequence[Sentences]
) -> tuple[list[list[str]], list[list[str]]]:
    """Reads the systems' outputs and the reference sets, and checks that they are aligned.

    Args:
        systems: Each system's output, by the name of its argument.
        references: One reference set, or a list of them.

    Returns:
        (outputs [num_systems][num_sentences], reference sets [num_references][num_sentences]).
    """
    outputs = [_read_input(name, value) for name, value in systems.items()]
    reference_sets = [_read_input(*item) for item in _name_reference_sets(references).items()]
    inputs = outputs + reference_sets
    if all(text.is_file for text in inputs):
        origins = [text.origin for text in inputs]
        aligned = align_lines([text.sentences for text in inputs], origins)
    else:
        _check_not_transposed(outputs[0], reference_sets)
        aligned = _align_to_list(inputs)
    aligned_references = aligned[len(outputs) :]
    if not any(any(sentences) for sentences in aligned_references):
        raise UserError(f"{reference_sets[0].origin}: is empty")
    return aligned[: len(outputs)], aligned_references


def _is_path(value: object) -> bool:
    return isinstance(value, str) or hasattr(value, "joinpath")  # a UPath is not a Path


def _name_reference_sets(references: Any) -> dict[str, Any]:
    """Tells one reference set from a list of them."""
    if _is_path(references) or not isinstance(references, Iterable):
        return {"references": references}
    items = list(references)
    if not items or (isinstance(items[0], str) and not _are_file_names(items)):
        return {"references": items}
    return {f"references[{index}]": item for index, item in enumerate(items)}


def _are_file_names(items: Sequence[object]) -> bool:
    """Tells file names from sentences. A mix is rejected: it may be a misspelled file name.

    Only local files are looked for: a sentence may look like a URL, which must not be opened.
    """
    # Unlike `Path.expanduser`, `os.path.expanduser` accepts any sentence that starts with `~`.
    is_file = {
        item: Path(os.path.expanduser(item)).is_file()  # noqa: PTH111
        for item in items
        if isinstance(item, str)
    }
    if len(set(is_file.values())) > 1:
        file_name = next(item for item in is_file if is_file[item])
        other = next(item for item in is_file if not is_file[item])
        raise UserError(
            f"references: {file_name!r} is a file, but {other!r} is not; if both are sentences, "
            "give [references]"
        )
    return all(is_file.values())


def _read_input(name: str, value: Any) -> _Input:
    if _is_path(value):
        path = as_path(value)
        if isinstance(value, str) and not path.exists():
            raise UserError(f"{name}={value!r}: no such file; give sentences as a list of strings")
        return _Input(str(path), read_lines(path), is_file=True)
    if not isinstance(value, Iterable):
        raise UserError(f"{name} must be a list of sentences or a file, not {value!r}")
    sentences = list(value)
    for index, sentence in enumerate(sentences):
        if not isinstance(sentence, str):
            raise UserError(f"{name}[{index}] must be a string, not {type(sentence).__name__}")
    return _Input(name, sentences, is_file=False)


def _check_not_transposed(hypotheses: _Input, reference_sets: Sequence[_Input]) -> None:
    """Other libraries take a list of references for each sentence, so this mistake is common."""
    count = len(hypotheses.sentences)
    has_list_per_sentence = len(reference_sets) == count > 1 and not reference_sets[0].is_file
    if has_list_per_sentence and len(reference_sets[0].sentences) != count:
        raise UserError(
            f"references looks transposed: it has a list for each of the {count} hypotheses; give "
            f"one list of {count} sentences for each reference set, as in list(zip(*references))"
        )


def _align_to_list(inputs: Sequence[_Input]) -> list[list[str]]:
    """Checks all lengths against the first list. A file may have further blank lines at its end."""
    first_list = next(text for text in inputs if not text.is_file)
    count = len(first_list.sentences)
    for text in inputs:
        has_blank_tail = text.is_file and not any(text.sentences[count:])
        if len(text.sentences) < count or (len(text.sentences) > count and not has_blank_tail):
            message = (
                f"{text.origin} has {len(text.sentences)} sentences, but {first_list.origin} has "
                f"{count}"
            )
            if "references" in (text.origin, first_list.origin):
                message += " (strings in references are sentences, unless all name local files)"
            raise UserError(message)
    return [text.sentences[:count] for text in inputs]
