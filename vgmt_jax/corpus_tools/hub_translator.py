"""Translates lines of text with a Hugging Face sequence-to-sequence model."""

import logging

import numpy as np
import torch
import transformers

from vgmt_jax.corpus_tools.hub_languages import configure_direction
from vgmt_jax.errors import UserError, format_list
from vgmt_jax.progress import quiet_transformers
from vgmt_jax.text_files import normalize_text
from vgmt_jax.tokenization.sentences import join_sentences, split_sentences

logger = logging.getLogger(__name__)

_CPU_BATCH_SIZE = 32
_ACCELERATOR_BATCH_SIZE = 256
_MAX_LENGTH = 512  # tokens; a tokenizer that declares no limit reports a huge one


class HubTranslator:
    """A Hugging Face model that is configured for one language pair.

    Args:
        name: The model's name on the Hub, or its directory. No code in it is run.
        source: The tag of the language to translate from.
        target: The tag of the language to translate to.
        beam: The beam size, or None for the model's default.
    """

    @quiet_transformers()
    def __init__(self, name: str, source: str, target: str, beam: int | None) -> None:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
                name, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise UserError(f"{name}: cannot be loaded as a translator: {cause}") from None
        self._tokenizer = tokenizer
        self._source = source
        self._max_length = min(tokenizer.model_max_length, _MAX_LENGTH)
        self._direction = configure_direction(tokenizer, model, source, target)
        self._beam = beam or self._direction.beam_size or model.generation_config.num_beams or 1
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self._device = accelerator or torch.device("cpu")
        self._model = model.eval().to(self._device)

    @quiet_transformers()
    def __call__(self, lines: list[str], path: object, line_numbers: range) -> list[str]:
        """Translates each sentence of each line separately.

        Args:
            lines: The source text.
            path: The file of `lines`, for messages.
            line_numbers: The numbers of `lines` in that file, for messages.

        Returns:
            One translation per line. It is empty if that of any of the line's sentences is.
        """
        groups = [split_sentences(line, self._source) for line in lines]
        sentences = [sentence for group in groups for sentence in group]
        sentence_line_numbers = [
            number for number, group in zip(line_numbers, groups, strict=True) for _ in group
        ]
        translations = iter(self._translate_sentences(sentences, path, sentence_line_numbers))
        translated_groups = [[next(translations) for _ in group] for group in groups]
        return [join_sentences(group) if all(group) else "" for group in translated_groups]

    def _translate_sentences(
        self, sentences: list[str], path: object, line_numbers: list[int]
    ) -> list[str]:
        tokenizer, prefix = self._tokenizer, self._direction.prefix
        input_ids = tokenizer([prefix + sentence for sentence in sentences])["input_ids"]
        order = np.argsort([len(ids) for ids in input_ids])  # minimizes padding
        if len(input_ids[order[-1]]) > self._max_length:
            raise UserError(
                f"{path}, line {line_numbers[order[-1]]}: has {len(input_ids[order[-1]])} tokens "
                f"in one sentence, but the model accepts at most {self._max_length}"
            )
        batch_size = _CPU_BATCH_SIZE if self._device.type == "cpu" else _ACCELERATOR_BATCH_SIZE
        translations, truncated_lines = [""] * len(sentences), []
        for indices in np.split(order, range(batch_size, len(order), batch_size)):
            outputs = self._generate_batch([input_ids[index] for index in indices])
            for index, output_ids in zip(indices, outputs, strict=True):
                text = tokenizer.decode(output_ids, skip_special_tokens=True)
                translations[index] = normalize_text(text)
                if tokenizer.eos_token_id not in output_ids:
                    truncated_lines.append(line_numbers[index])
        if truncated_lines:
            message = "%s: %d translations reached the length limit and are truncated: line %s"
            logger.warning(message, path, len(truncated_lines), format_list(truncated_lines))
        return translations

    def _generate_batch(self, input_ids: list[list[int]]) -> list[list[int]]:
        """Returns the generated ids, without the decoder's start token or a forced first token."""
        options, prompt_length = {}, 1
        if self._direction.forced_bos_token_id is not None:
            options["forced_bos_token_id"] = self._direction.forced_bos_token_id
            prompt_length += 1
        inputs = self._tokenizer.pad({"input_ids": input_ids}, return_tensors="pt")
        outputs = self._model.generate(
            **inputs.to(self._device),
            num_beams=self._beam,
            do_sample=False,
            num_return_sequences=1,
            forced_eos_token_id=None,  # a forced EOS would conceal a truncation
            max_new_tokens=min(self._max_length, 2 * max(map(len, input_ids)) + 10),
            **options,
        )
        return outputs[:, prompt_length:].tolist()
