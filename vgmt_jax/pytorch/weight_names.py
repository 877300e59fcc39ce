"""Maps Flax weight paths to the names and axis orders of PyTorch code."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
from flax import traverse_util

from vgmt_jax.models.base import Variables

type Rules = Mapping[str, str]  # regular expressions and their replacements, applied in order
type Weights = dict[str, np.ndarray]  # by Flax path or by PyTorch key

# What PyTorch's own layers call their weights and statistics.
LEAF_RULES: Rules = {
    r"/(kernel|scale|embedding)$": "/weight",
    r"/(mean|var)$": r"/running_\1",
}

# In the result, `encoder` and `decoder` stand for VTLM's two state dictionaries.
VTLM_RULES: Rules = {
    **LEAF_RULES,
    r"^words/": "encoder/embeddings/",
    r"^target_words/": "decoder/embeddings/",
    r"^label_head": "encoder/img_pred_layer/proj",
    r"/positions/": "/position_embeddings/",
    r"/languages/": "/lang_embeddings/",
    r"embedding_norm": "layer_norm_emb",
    r"projector": "projector/linear",
    r"box_encoding": "regional_encodings/linear",
    r"layers_(\d+)/self_attention": r"attentions/\1",
    r"layers_(\d+)/cross_attention": r"encoder_attn/\1",
    r"layers_(\d+)/self_residual/norm": r"layer_norm1/\1",
    r"layers_(\d+)/cross_residual/norm": r"layer_norm15/\1",
    r"layers_(\d+)/feed_forward_residual/norm": r"layer_norm2/\1",
    r"layers_(\d+)/feed_forward/expand": r"ffns/\1/lin1",
    r"layers_(\d+)/feed_forward/contract": r"ffns/\1/lin2",
    r"/(q|k|v|out)(?:uery|ey|alue|put)/": r"/\1_lin/",
}

# The names in a BART layer, and in a BART encoder or decoder.
BART_LAYER_RULES: Rules = {
    r"_attention/(q|k|v|out)(?:uery|ey|alue|put)/": r"_attention/\1_proj/",
    r"self_attention": "self_attn",
    r"cross_attention": "encoder_attn",
    r"self_residual/norm": "self_attn_layer_norm",
    r"cross_residual/norm": "encoder_attn_layer_norm",
    r"feed_forward_residual/norm": "final_layer_norm",
    r"feed_forward/expand": "fc1",
    r"feed_forward/contract": "fc2",
}
BART_STACK_RULES: Rules = {
    r"/positions/": "/embed_positions/",
    r"embedding_norm": "layernorm_embedding",
    r"coder/final_norm": "coder/layer_norm",
}


def flatten_variables(
    variables: Variables, collections: Iterable[str] = ("params", "batch_stats")
) -> Weights:
    """Returns the arrays of `collections` by Flax path, in PyTorch's axis order."""
    weights: Weights = {}
    for collection in collections:
        weights |= traverse_util.flatten_dict(variables.get(collection, {}), sep="/")
    return {
        path: np.asarray(weight).transpose(get_torch_axes(path, weight.ndim))
        for path, weight in weights.items()
    }


def get_torch_axes(path: str, rank: int) -> tuple[int, ...]:
    """Returns the transposition to PyTorch, where a kernel is [outputs, inputs, *window]."""
    axes = tuple(range(rank))
    if path.endswith("/kernel") and rank >= 2:
        return (axes[-1], axes[-2], *axes[:-2])
    return axes


def apply_rules(path: str, *rule_sets: Rules) -> str:
    """Returns `path` after all substitutions, with PyTorch's separator."""
    for rules in rule_sets:
        for pattern, replacement in rules.items():
            path = re.sub(pattern, replacement, path)
    return path.replace("/", ".")


def fold_language(weights: Weights, stack: str, language: int) -> np.ndarray:
    """Pops a stack's language embedding, and returns the position embedding with it added.

    In a translation model each stack reads one language, so the sum is exact.
    """
    language_embedding = weights.pop(f"{stack}/languages/embedding")
    return weights[f"{stack}/positions/embedding"] + language_embedding[language]
