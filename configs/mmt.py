"""ImagiT's baselines, which take the true image: multimodal self-attention, or gated fusion.

    vgmt train --config=mmt
    vgmt train --config=mmt --config.translation.architecture=gated_fusion

Scores are in docs/results.md.
"""

from ml_collections import ConfigDict

VARIANTS = ("paper",)

SMALL_MODEL = {"width": 128, "feed_forward": 256, "heads": 4, "layers": 4, "norm": "pre"}
# Muon updates the weight matrices at `muon_rate`, and Adam the rest at `learning_rate`.
MUON = {
    "learning_rate": 0.004,
    "muon_rate": 0.01,
    "weight_decay": 0.05,
    "schedule": "linear",
    "warmup_steps": 150,
}
TRANSLATION = {
    "objective": "translation",
    "architecture": "multimodal_attention",
    "batch_size": 128,
    "epochs": 16,
    "min_steps": 150,
    "validations": 5,
    "optimizer": MUON,
    "dropout": {"hidden": 0.15, "regions": 0.15},
    "label_smoothing": 0.1,
}

PAPER_MODEL = {
    "width": 512,
    "feed_forward": 2048,
    "heads": 8,
    "layers": 6,
    "norm": "post",
    "norm_epsilon": 1e-12,
    "share_embeddings": False,
}
PAPER_TRANSLATION = {
    "objective": "translation",
    "architecture": "multimodal_attention",
    "batch_size": 64,
    "epochs": 300,
    "patience": 10,
    "optimizer": {
        "learning_rate": (512 * 8000) ** -0.5,
        "schedule": "inverse_sqrt",
        "warmup_steps": 8000,
    },
    "dropout": {"hidden": 0.1},
    "label_smoothing": 0.1,
}


def get_config(variant: str = "") -> ConfigDict:
    is_paper = variant == "paper"
    config = ConfigDict()
    config.model = PAPER_MODEL if is_paper else SMALL_MODEL
    config.stages = ("translation",)
    config.translation = PAPER_TRANSLATION if is_paper else TRANSLATION
    return config
