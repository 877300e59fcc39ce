"""Translation language modeling (TLM) on sentence pairs, then a text-only translator.

    vgmt train --config=tlm --config.data.dir=multi30k

`--config.pretrain.objective=mlm` pre-trains on single sentences. Scores are in docs/results.md.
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
PRETRAIN = {
    "objective": "tlm",
    "architecture": "masked_lm",
    "batch_size": 128,
    "epochs": 10,
    "min_steps": 120,
    "validations": 4,
    "snapshot_every": 1,
    "optimizer": MUON,
    "dropout": {"hidden": 0.05},
    "masking": {"word_rate": 0.15, "region_rate": 0.15, "min_label_score": 0.7},
}
FINETUNE = {
    "objective": "translation",
    "architecture": "nmt",
    "init": "pretrain",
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
PAPER_ADAM = {"learning_rate": 1e-4, "beta2": 0.999, "clip_norm": 5.0, "schedule": "constant"}
PAPER_PRETRAIN = {
    "objective": "tlm",
    "architecture": "masked_lm",
    "batch_size": 64,
    "epochs": 1000,
    "epoch_size": 300_000,
    "patience": 25,
    "snapshot_every": 5,
    "optimizer": PAPER_ADAM,
    "dropout": {"hidden": 0.1, "attention": 0.1, "regions": 0.1},
    "masking": {"word_rate": 0.15, "region_rate": 0.15},
}
PAPER_FINETUNE = {
    "objective": "translation",
    "architecture": "nmt",
    "init": "pretrain",
    "batch_size": 64,
    "epochs": 80,
    "patience": 20,
    "optimizer": PAPER_ADAM,
    "dropout": {"hidden": 0.2, "attention": 0.1, "regions": 0.1},
}


def get_config(variant: str = "") -> ConfigDict:
    is_paper = variant == "paper"
    config = ConfigDict()
    config.model = PAPER_MODEL if is_paper else SMALL_MODEL
    config.stages = ("pretrain", "finetune")
    config.pretrain = PAPER_PRETRAIN if is_paper else PRETRAIN
    config.finetune = PAPER_FINETUNE if is_paper else FINETUNE
    return config
