"""Writes a checkpoint that VTLM's original code can load."""

from pathlib import Path

import msgspec
import safetensors.numpy
import torch

from vgmt_jax.errors import UserError
from vgmt_jax.model_io import ModelMetadata, TrainedModel
from vgmt_jax.models.architectures import build_model
from vgmt_jax.pytorch import vtlm_layout
from vgmt_jax.pytorch.capabilities import VTLM_NORM_EPSILON, find_xlm_mismatch
from vgmt_jax.pytorch.self_check import SelfCheck, compute_logits
from vgmt_jax.pytorch.vtlm_import import UNUSED_WEIGHTS_FILE, extract_state_dict, read_checkpoint
from vgmt_jax.text_files import encode_lines
from vgmt_jax.tokenization.tokenizer import NUM_SPECIAL_TOKENS
from vgmt_jax.tokenization.vtlm_bpe import VTLMTokenizer

CHECKPOINT_FILE = "checkpoint.pth"
_SPECIAL_TOKENS = ["<s>", "</s>", "<pad>", "<unk>", *(f"<special{index}>" for index in range(10))]
_LOGGED_FLAGS = ("emb_dim", "n_layers", "n_heads")  # VTLM's fine-tuning reads them from train.log


def write_export(trained: TrainedModel, model_directory: Path, output_directory: Path) -> None:
    """Writes the checkpoint, the vocabulary and `train.log`, and checks the checkpoint."""
    spec = trained.metadata.model
    mismatch, epsilon = find_xlm_mismatch(spec), spec.transformer.norm_epsilon
    if mismatch is None and epsilon != VTLM_NORM_EPSILON:
        mismatch = f"its epsilon is {VTLM_NORM_EPSILON}, but model.norm_epsilon={epsilon}"
    if mismatch is not None:
        raise UserError(
            f"{model_directory}: VTLM's code cannot run this model ({mismatch}); "
            "use --format=transformers"
        )
    unused_path, unused = model_directory / UNUSED_WEIGHTS_FILE, {}
    if unused_path.exists():
        unused = safetensors.numpy.load(unused_path.read_bytes())
    state = vtlm_layout.to_vtlm_state(spec, trained.variables, unused)
    state_dicts: dict[str, dict[str, torch.Tensor]] = {}
    for key, weight in state.items():
        stack, _, name = key.partition(".")
        state_dicts.setdefault(stack, {})[name] = torch.tensor(weight)
    if not build_model(spec).translates:
        state_dicts = {"model": state_dicts["encoder"]}

    tokens, counts = _write_vocabulary(trained, output_directory)
    flags = _make_flags(trained.metadata, state)
    log_lines = [f"{flag}: {flags[flag]}" for flag in _LOGGED_FLAGS]
    (output_directory / "train.log").write_bytes(encode_lines(log_lines))
    checkpoint = {
        **state_dicts,
        "dico_id2word": dict(enumerate(tokens)),
        "dico_word2id": {token: token_id for token_id, token in enumerate(tokens)},
        "dico_counts": dict(zip(tokens, counts, strict=True)),
        "params": flags,
    }
    torch.save(checkpoint, output_directory / CHECKPOINT_FILE)
    _check_checkpoint(trained, output_directory / CHECKPOINT_FILE)


def _write_vocabulary(trained: TrainedModel, directory: Path) -> tuple[list[str], list[int]]:
    """Writes `vocabulary.txt` and the subword model, and returns the tokens and their counts."""
    tokenizer = trained.tokenizer
    tokens = _SPECIAL_TOKENS + tokenizer.get_tokens()[NUM_SPECIAL_TOKENS:]
    if isinstance(tokenizer, VTLMTokenizer):
        counts = tokenizer.counts
        (directory / "bpe.codes").write_bytes(encode_lines(tokenizer.codes))
    else:  # VTLM's code only requires descending counts
        counts = [0] * NUM_SPECIAL_TOKENS + list(range(len(tokens) - NUM_SPECIAL_TOKENS, 0, -1))
        (directory / "sentencepiece.model").write_bytes(tokenizer.serialized)
    lines = [f"{token} {count}" for token, count in zip(tokens, counts, strict=True)]
    (directory / "vocabulary.txt").write_bytes(encode_lines(lines[NUM_SPECIAL_TOKENS:]))
    return tokens, counts


def _make_flags(metadata: ModelMetadata, state: vtlm_layout.State) -> dict[str, object]:
    """Returns the training flags that a checkpoint stores under `params`."""
    spec, settings = metadata.model, metadata.model.transformer
    flags: dict[str, object] = {
        "emb_dim": settings.width,
        "n_layers": settings.layers,
        "n_heads": settings.heads,
        "gelu_activation": settings.activation == "gelu",
        "reg_enc_bias": "encoder.regional_encodings.linear.bias" in state,
        "lang2id": {language: index for index, language in enumerate(spec.languages)},
        "mt_steps": [],
        "mmt_steps": [],
    }
    model = build_model(spec)
    if model.translates:
        steps_flag = "mmt_steps" if model.sees_pictures else "mt_steps"
        flags[steps_flag] = [(metadata.source, metadata.target)]
    if spec.features:
        flags["num_of_regions"] = spec.features.regions
    if metadata.dropout:
        for field, flag in vtlm_layout.DROPOUT_FLAGS.items():
            flags[flag] = getattr(metadata.dropout, field)
    return flags


def _check_checkpoint(trained: TrainedModel, path: Path) -> None:
    """Reads the file back as an import does, because VTLM's code no longer installs."""
    settings = msgspec.structs.replace(trained.metadata.model.transformer, share_embeddings=False)
    spec = msgspec.structs.replace(trained.metadata.model, transformer=settings)
    state = extract_state_dict(read_checkpoint(path))
    variables, _ = vtlm_layout.from_vtlm_state(spec, state, path)
    check = SelfCheck(trained)
    actual = compute_logits(spec, variables, check.batch)
    check.check_logits(actual, check.compute_jax_logits(check.batch))
