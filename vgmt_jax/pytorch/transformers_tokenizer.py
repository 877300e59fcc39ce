"""Converts a SentencePiece BPE model to a Hugging Face tokenizer, which needs no SentencePiece."""

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from vgmt_jax.pytorch.modules.tokenization_vgmt import VgmtTokenizer
from vgmt_jax.tokenization.tokenizer import BOS, EOS, MASK, NUM_SPECIAL_TOKENS, PAD, UNK, Tokenizer

_SPACE = "\u2581"


def make_tokenizer(tokenizer: Tokenizer, max_positions: int) -> VgmtTokenizer:
    """Returns a tokenizer that gives the same ids, for inputs of up to `max_positions` tokens."""
    tokens = tokenizer.get_tokens()
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    # SentencePiece merges any two adjacent tokens that spell a token, in the order of the ids.
    merges = [
        (token[:offset], token[offset:])
        for token in tokens[NUM_SPECIAL_TOKENS:]
        for offset in range(1, len(token))
        if token[:offset] in ids and token[offset:] in ids
    ]
    backend = tokenizers.Tokenizer(
        models.BPE(ids, merges, unk_token=tokens[UNK], byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence(
        [
            normalizers.Replace("\ufeff", ""),
            normalizers.NFC(),
            normalizers.Replace(Regex(r"[\s\x1c-\x1f]+"), " "),
            normalizers.Strip(),
        ]
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace(_SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    roles = {"bos": BOS, "eos": EOS, "pad": PAD, "unk": UNK, "mask": MASK}
    hf_tokenizer = VgmtTokenizer(
        tokenizer_object=backend,
        model_max_length=max_positions,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,  # a literal "</s>" in the text is not EOS
        clean_up_tokenization_spaces=False,
        **{f"{role}_token": tokens[token_id] for role, token_id in roles.items()},
    )
    hf_tokenizer._switch_to_input_mode()
    return hf_tokenizer
