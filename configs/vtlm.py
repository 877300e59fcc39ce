"""vTLM pre-training on sentence pairs and image regions, then a multimodal translator.

    vgmt train --config=vtlm
    vgmt train --config=vtlm --workdir=runs/multi30k \\
        --config.data.dir=multi30k --config.data.features=features
    vgmt train --config=vtlm:best --config.data.dir=multi30k --config.data.features=features

`--config.finetune.architecture=nmt` fine-tunes on text alone. Scores are in docs/results.md.
"""

from ml_collections import ConfigDict

VARIANTS = ("paper", "best")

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
    "objective": "vtlm",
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
    "architecture": "mmt",
    "init": "pretrain",
    "batch_size": 128,
    "epochs": 16,
    "min_steps": 150,
    "validations": 5,
    "optimizer": MUON,
    "dropout": {"hidden": 0.15, "regions": 0.15},
    "label_smoothing": 0.1,
}

# Both directions at a constant learning rate, then one direction while the rate decays.
TUNED = FINETUNE | {"dropout": {"hidden": 0.1}, "split_rate": 0.1, "validations": 1}
BOTH_WAYS = TUNED | {"both_ways": True, "epochs": 9, "optimizer": MUON | {"schedule": "constant"}}
ONE_WAY = TUNED | {"init": "both_ways", "epochs": 18, "optimizer": MUON | {"warmup_steps": 20}}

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
    "objective": "vtlm",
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
    "architecture": "mmt",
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
    config.pretrain = PAPER_PRETRAIN if is_paper else PRETRAIN
    if variant == "best":
        config.stages = ("pretrain", "both_ways", "finetune")
        config.both_ways = BOTH_WAYS
        config.finetune = ONE_WAY
        config.search = {"beam": 5, "length_penalty": 1.4}
    else:
        config.stages = ("pretrain", "finetune")
        config.finetune = PAPER_FINETUNE if is_paper else FINETUNE
    return config
