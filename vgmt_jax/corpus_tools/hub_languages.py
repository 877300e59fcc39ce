"""Sets the language pair of a Hugging Face translation model, or rejects the model."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import transformers

from vgmt_jax.errors import UserError
from vgmt_jax.tokenization.languages import get_base_language, get_script


class Direction(NamedTuple):
    """The inputs and generation options that select a model's target language."""

    prefix: str = ""  # prepended to each source sentence
    forced_bos_token_id: int | None = None  # the first generated token
    beam_size: int | None = None  # from `task_specific_params`, if the model has them


def configure_direction(tokenizer: Any, model: Any, source: str, target: str) -> Direction:
    """Configures a model for a language pair.

    Args:
        tokenizer: The model's tokenizer. Its `src_lang`, if it has one, is set in place.
        model: A transformers sequence-to-sequence model.
        source: The tag of the language to translate from.
        target: The tag of the language to translate to.

    Returns:
        What each call of `generate` needs to produce `target`.

    Raises:
        UserError: The model's files do not state that it translates `source` to `target`.
    """
    direction = _find_direction(tokenizer, model, source, target)
    if direction is None:
        raise UserError(
            f"{model.name_or_path}: does not declare that it translates {source} to {target}; "
            "choose another --model, --source or --target"
        )
    return direction


def _find_direction(tokenizer: Any, model: Any, source: str, target: str) -> Direction | None:
    if isinstance(tokenizer, transformers.NllbTokenizer | transformers.M2M100Tokenizer):
        return _configure_language_tokens(tokenizer, source, target)
    if isinstance(tokenizer, transformers.MBartTokenizer | transformers.MBart50Tokenizer):
        return _configure_mbart(tokenizer, model, source, target)
    if isinstance(tokenizer, transformers.MarianTokenizer) and tokenizer.target_lang:
        return _find_marian_direction(tokenizer, source, target)
    if isinstance(tokenizer, transformers.FSMTTokenizer):
        matches = _match_tag(source, [tokenizer.src_lang]), _match_tag(target, [tokenizer.tgt_lang])
        return Direction() if all(matches) else None
    tasks = getattr(model.config, "task_specific_params", None) or {}
    task = tasks.get(f"translation_{get_base_language(source)}_to_{get_base_language(target)}")
    if task is None:
        return None
    return Direction(prefix=task.get("prefix", ""), beam_size=task.get("num_beams"))


def _configure_language_tokens(tokenizer: Any, source: str, target: str) -> Direction | None:
    """NLLB and M2M100 translate between any two of their languages."""
    token_ids = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab()
    source_tag, target_tag = _match_tag(source, token_ids), _match_tag(target, token_ids)
    if source_tag is None or target_tag is None:
        return None
    tokenizer.src_lang = source_tag
    return Direction(forced_bos_token_id=token_ids[target_tag])


def _configure_mbart(tokenizer: Any, model: Any, source: str, target: str) -> Direction | None:
    """Every mBART lists all languages, even if it is only pretrained and copies its input.

    One that was fine-tuned for `target` starts its output with that language's token.
    """
    token_ids, generation_config = tokenizer.lang_code_to_id, model.generation_config
    source_tag, target_tag = _match_tag(source, token_ids), _match_tag(target, token_ids)
    if source_tag is None or target_tag is None:
        return None
    if generation_config.forced_bos_token_id == token_ids[target_tag]:
        tokenizer.src_lang = source_tag
        return Direction(forced_bos_token_id=token_ids[target_tag])
    is_bilingual = generation_config.decoder_start_token_id == token_ids[target_tag]
    return Direction() if is_bilingual and tokenizer.src_lang == source_tag else None


def _find_marian_direction(tokenizer: Any, source: str, target: str) -> Direction | None:
    sources = (tokenizer.source_lang or "mul").split("+")
    # A group, such as `mul`, `gem` or `ROMANCE`, has no two-letter code and lists no members.
    has_group = any(len(get_base_language(tag)) > 2 for tag in sources)
    if not has_group and not _match_tag(source, sources):
        return None
    target_tags = [token.strip("<>") for token in tokenizer.supported_language_codes]
    target_tag = _match_tag(target, target_tags)
    if target_tag:
        return Direction(prefix=f">>{target_tag}<< ")
    return Direction() if _match_tag(target, [tokenizer.target_lang]) else None


def _match_tag(requested: str, tags: Iterable[str]) -> str | None:
    """Returns the tag with the language and script of `requested`, preferring an exact match."""
    language, script = get_base_language(requested), get_script(requested)
    candidates = [tag for tag in tags if get_base_language(tag) == language]
    same_script = [tag for tag in candidates if get_script(tag) == script]
    if same_script or script != get_script(language):
        candidates = same_script
    normalized = requested.replace("_", "-").lower()
    exact_matches = [tag for tag in candidates if tag.replace("_", "-").lower() == normalized]
    return next(iter(exact_matches or candidates), None)
