"""Translates a file with an exported model, to compare with `vgmt translate`. Needs no JAX.

    python -m tools.translate_export EXPORT test.en --beam=1 [--images=NAMES --features=STORE]

From vgmt_jax it imports only the file readers, the sentence splitter and the allocator setup.
"""

import argparse
import itertools
import json
import os
from pathlib import Path

import numpy as np

from vgmt_jax import runtime
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.text_files import normalize_text, read_lines
from vgmt_jax.tokenization.sentences import find_segments, join_sentences


def translate_with_ctranslate2(
    flags: argparse.Namespace, sentences: list[str], image_names: list[str]
) -> list[str]:
    """Returns the translations. `image_names` is unused, since the model is text-only."""
    import ctranslate2
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor(str(flags.export / "sentencepiece.model"))
    translator = ctranslate2.Translator(
        str(flags.export),
        "auto",
        compute_type=flags.precision,
        inter_threads=os.cpu_count(),
        intra_threads=1,
    )
    results = translator.translate_batch(
        processor.encode(sentences, out_type=str),
        beam_size=flags.beam,
        max_batch_size=flags.batch,
        max_decoding_length=flags.max_length,
    )
    return processor.decode([result.hypotheses[0] for result in results])


def translate_with_transformers(
    flags: argparse.Namespace, sentences: list[str], image_names: list[str]
) -> list[str]:
    """Returns the translations in input order, computed in batches of similar length."""
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(flags.export, trust_remote_code=True)
    model = AutoModelForSeq2SeqLM.from_pretrained(flags.export, trust_remote_code=True)
    store = FeatureStore(flags.features) if flags.features else None
    order = np.argsort([len(ids) for ids in tokenizer(sentences)["input_ids"]], kind="stable")
    translations = {}
    for indices in np.split(order, range(flags.batch, len(order), flags.batch)):
        inputs = tokenizer(
            [sentences[index] for index in indices], padding=True, return_tensors="pt"
        )
        if store:
            regions = store.lookup([store.find(image_names[index]) for index in indices])
            inputs["features"] = torch.tensor(regions.features)
            inputs["boxes"] = torch.tensor(regions.boxes)
            inputs["region_mask"] = torch.tensor(regions.mask)
        max_length = min(2 * inputs["input_ids"].shape[1] + 7, model.config.max_position_embeddings)
        output = model.generate(**inputs, num_beams=flags.beam, max_length=max_length)
        texts = tokenizer.batch_decode(output, skip_special_tokens=True)
        translations.update(zip(indices, texts, strict=True))
    return [translations[index] for index in range(len(sentences))]


def split_lines(export_directory: Path, lines: list[str]) -> list[list[str]]:
    """Returns each line's segments, as `vgmt translate` splits them. A blank line has none."""
    metadata = json.loads((export_directory / "vgmt_export.json").read_bytes())
    language, max_sentences = metadata.get("source", "en"), metadata.get("max_sentences", 1)
    return [
        [line[start:end] for start, end in find_segments(line, language, max_sentences)]
        if line
        else []
        for line in map(normalize_text, lines)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("input", type=Path)
    parser.add_argument("--beam", type=int, default=5)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--features", type=Path)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument(
        "--precision", default="float32", help="CTranslate2's compute type, such as int8"
    )
    parser.add_argument(
        "--longest",
        dest="max_length",
        type=int,
        default=256,
        help="CTranslate2's maximum output length, in tokens",
    )
    flags = parser.parse_args()
    runtime.configure_allocator()
    translate = translate_with_transformers
    if (flags.export / "model.bin").exists():
        translate = translate_with_ctranslate2
    lines = split_lines(flags.export, read_lines(flags.input))
    image_names = []
    if flags.features:
        for name, segments in zip(read_lines(flags.images), lines, strict=True):
            image_names += [name] * len(segments)
    translations = iter(translate(flags, list(itertools.chain.from_iterable(lines)), image_names))
    for segments in lines:
        print(join_sentences([next(translations) for _ in segments]))


if __name__ == "__main__":
    main()
