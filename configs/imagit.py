"""ImagiT: trains with images, and translates without them.

    vgmt train --config=imagit
    vgmt train --config=imagit --workdir=runs/multi30k \\
        --config.data.dir=multi30k --config.data.features=features
    vgmt train --config=imagit:best --config.data.dir=multi30k --config.data.features=features

Only the stages that lead to the last one run. These flags add one, except to `:best`:

    --config.captioner.init=pretrain     starts the encoder and decoder from a vTLM pre-training
    --config.translation.init=imagine    first trains the generator on `imagine.data.dir`'s captions

`--config.translation.losses.captioning=0` is the paper's ablation. Scores are in docs/results.md.
"""

from ml_collections import ConfigDict

VARIANTS = ("paper", "best")

SMALL_MODEL = {"width": 128, "feed_forward": 256, "heads": 4, "layers": 4, "norm": "pre"}
SMALL_OPTIONS = {
    "channels": 32,
    "visual_width": 64,
    "discriminator_width": 128,
    "captioner_width": 128,
}
# Muon updates the weight matrices at `muon_rate`, and Adam the rest at `learning_rate`.
MUON = {
    "learning_rate": 0.004,
    "muon_rate": 0.01,
    "weight_decay": 0.05,
    "schedule": "linear",
    "warmup_steps": 150,
}
GAN_ADAM = {"learning_rate": 2e-4, "beta1": 0.5, "beta2": 0.999, "schedule": "halving"}
LOSSES = {
    "translation": 40.0,
    "captioning": 20.0,
    "adversarial": 1.0,
    "kl": 1.0,
    "ranking": 10.0,
    "mismatch": 1.0,
    "margin": 0.1,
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
CAPTIONER = {
    "objective": "captioning",
    "architecture": "imagit",
    "batch_size": 128,
    "epochs": 10,
    "min_steps": 150,
    "validations": 3,
    "optimizer": MUON,
    "dropout": {"hidden": 0.2},
}
SCHEDULE = {
    "batch_size": 128,
    "epochs": 16,
    "min_steps": 150,
    "validations": 5,
    "optimizer": MUON,
    "dropout": {"hidden": 0.15, "regions": 0.15},
}
GAN = {
    "architecture": "imagit",
    "init": "captioner",
    "generator_optimizer": MUON,
    "discriminator_optimizer": GAN_ADAM,
    "losses": LOSSES,
}
IMAGINE = SCHEDULE | GAN | {"objective": "imagination", "epochs": 3}
TRANSLATION = SCHEDULE | GAN | {"objective": "imagit", "label_smoothing": 0.1}

# Text in both directions at a constant learning rate, then ImagiT while the rate decays.
TUNED = {"dropout": {"hidden": 0.1}, "label_smoothing": 0.1, "split_rate": 0.1, "validations": 1}
BOTH_WAYS = SCHEDULE | TUNED | {
    "objective": "translation",
    "architecture": "nmt",
    "both_ways": True,
    "epochs": 9,
    "optimizer": MUON | {"schedule": "constant"},
}  # fmt: skip
ONE_WAY = TRANSLATION | TUNED | {
    "epochs": 18,
    "optimizer": MUON | {"warmup_steps": 20},
    "losses": LOSSES | {"ranking": 0.5},  # a larger weight slows the learning of translation
}  # fmt: skip

PAPER_MODEL = {
    "width": 512,
    "feed_forward": 2048,
    "heads": 8,
    "layers": 6,
    "norm": "post",
    "norm_epsilon": 1e-12,
    "share_embeddings": False,
}
PAPER_OPTIONS = {
    "channels": 128,
    "visual_width": 256,
    "discriminator_width": 512,
    "captioner_width": 512,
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
PAPER_CAPTIONER = CAPTIONER | {
    "batch_size": 64,
    "validations": 0,
    "optimizer": {"learning_rate": 1e-3},
}
PAPER_GAN = GAN | {
    "batch_size": 64,
    "patience": 10,
    "optimizer": {
        "learning_rate": (512 * 8000) ** -0.5,
        "schedule": "inverse_sqrt",
        "warmup_steps": 8000,
    },
    "generator_optimizer": GAN_ADAM,
    "dropout": {"hidden": 0.1},
}
PAPER_IMAGINE = PAPER_GAN | {"objective": "imagination", "epochs": 20}
PAPER_TRANSLATION = PAPER_GAN | {"objective": "imagit", "epochs": 300, "label_smoothing": 0.1}


def get_config(variant: str = "") -> ConfigDict:
    is_paper = variant == "paper"
    config = ConfigDict()
    config.model = PAPER_MODEL if is_paper else SMALL_MODEL
    config.options = {"imagit": PAPER_OPTIONS if is_paper else SMALL_OPTIONS}
    if variant == "best":
        config.stages = ("both_ways", "captioner", "translation")
        config.both_ways = BOTH_WAYS
        config.captioner = CAPTIONER | {"init": "both_ways"}
        config.translation = ONE_WAY
        config.search = {"beam": 5, "length_penalty": 1.4}
        return config

    config.stages = ("pretrain", "captioner", "imagine", "translation")
    config.pretrain = PAPER_PRETRAIN if is_paper else PRETRAIN
    config.captioner = PAPER_CAPTIONER if is_paper else CAPTIONER
    config.imagine = PAPER_IMAGINE if is_paper else IMAGINE
    config.translation = PAPER_TRANSLATION if is_paper else TRANSLATION
    return config
