"""Times a loaded `Translator` against Transformers' `generate`, on a model with random weights."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tools.benchmark.context import BenchmarkContext, save_random_model
from tools.benchmark.inference import OUTPUT_LENGTH, select_short_sentences
from tools.benchmark.stages import SizedStage
from tools.benchmark.timing import Timing
from tools.benchmark.worker import wait_for_turn
from tools.gpu_checks.session import Failure, Session

type _Results = dict[int, tuple[Timing, list[str]]]  # with the translations, by beam size

_BEAM_SIZES = (5, 1)
_GENERATE_BATCH_SIZE = 512


def prepare_translation(session: Session, size: str) -> Callable[[], None]:
    """Loads and warms up both implementations. Returns the function that times them."""
    context = session.context
    model = context.scratch / f"translate-{size}/model"
    sentences = session.run_worker(
        f"model {size}", _write_model, context, size, model, jax_on_device=False
    )
    workers = [sentences, sentences]
    if not isinstance(sentences, Failure):
        sentences = sentences[: session.sentence_count]
        arguments = model, sentences, context.round_count
        workers = [
            session.start_worker(f"translate {size}", _time_vgmt, *arguments, jax_on_device=True),
            session.start_worker(
                f"generate {size}", _time_generate, *arguments, jax_on_device=False
            ),
        ]
        for worker in workers:
            worker.wait_until_ready(session.ready_deadline)

    def time_implementations() -> None:
        results = [session.get_result(worker) for worker in workers]
        for beam in _BEAM_SIZES:
            (vgmt, lines), (baseline, baseline_lines) = (
                (result, []) if isinstance(result, Failure) else result[beam] for result in results
            )
            agreement = "not measured"
            if lines and baseline_lines:
                agreement = f"{np.mean(np.array(lines) == np.array(baseline_lines)):.1%}"
            labels = {"Translating, sentences/s": f"{size}, beam {beam}", "Agreement": agreement}
            timings = {"vgmt_jax": vgmt, "`generate`": baseline}
            session.write_comparison(labels, timings, len(sentences))

    return time_implementations


def _write_model(context: BenchmarkContext, size: str, directory: Path) -> list[str]:
    """Writes a model that always generates `OUTPUT_LENGTH` tokens. Returns sentences for it."""
    from vgmt_jax.experiment.config import load_config, parse_experiment
    from vgmt_jax.model_io import ModelMetadata
    from vgmt_jax.models.spec import ModelSpec
    from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer

    overrides = {**context.overrides, "model.max_positions": OUTPUT_LENGTH + 1}
    experiment = parse_experiment(load_config(SizedStage("NMT", size).config, overrides))
    split = context.read_split("train")
    tokenizer = SentencePieceTokenizer.learn([*split.source, *split.target])
    spec = ModelSpec("nmt", experiment.model, len(tokenizer), ("de", "en", "img"), None, {})
    metadata = ModelMetadata(source="en", target="de", search=experiment.search, model=spec)
    save_random_model(metadata, tokenizer, directory)
    return select_short_sentences(split.source, tokenizer)


def _time_vgmt(model: Path, sentences: list[str], round_count: int) -> _Results:
    from vgmt_jax import Translator, runtime

    runtime.configure_process()
    translators = {beam: Translator.load(model, beam=beam) for beam in _BEAM_SIZES}
    return _time_beams(lambda beam: translators[beam].translate(sentences), round_count)


def _time_generate(model: Path, sentences: list[str], round_count: int) -> _Results:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    from vgmt_jax.pytorch.export import export

    exported = model.with_name("export")
    export(model, exported)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    torch.set_float32_matmul_precision("high")  # TensorFloat-32, which is JAX's default
    tokenizer = AutoTokenizer.from_pretrained(exported, trust_remote_code=True)
    network = AutoModelForSeq2SeqLM.from_pretrained(exported, trust_remote_code=True).to(device)

    def translate(beam: int) -> list[str]:
        translations = []
        for batch in itertools.batched(sentences, _GENERATE_BATCH_SIZE, strict=False):
            inputs = tokenizer(list(batch), padding=True, return_tensors="pt").to(device)
            output = network.generate(**inputs, num_beams=beam, max_length=OUTPUT_LENGTH + 1)
            translations += tokenizer.batch_decode(output.tolist(), skip_special_tokens=True)
        return translations

    return _time_beams(translate, round_count)


def _time_beams(translate: Callable[[int], list[str]], round_count: int) -> _Results:
    results = {}
    for beam in _BEAM_SIZES:
        start_time = time.perf_counter()
        translations = translate(beam)
        results[beam] = Timing(time.perf_counter() - start_time), translations
    wait_for_turn()
    for beam, (timing, _) in results.items():
        for _ in range(round_count):
            start_time = time.perf_counter()
            translate(beam)
            timing.round_seconds.append(time.perf_counter() - start_time)
    return results
