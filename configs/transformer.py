"""A text-only Transformer, trained from scratch.

    vgmt train --config=transformer --config.data.dir=multi30k
    vgmt train --config=transformer:quick --config.data.dir=multi30k
    vgmt train --config=transformer:best --config.data.dir=multi30k

`:quick` trains longer than the default, on the sentence pairs alone. `:best` continues from there
with monolingual text: in Multi30k, the captions of task 2. `:paper` is the VTLM authors' baseline.
`--config.translation.architecture=mmt` adds image regions. Scores are in docs/results.md.
"""

from ml_collections import ConfigDict

VARIANTS = ("paper", "quick", "best")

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
    "architecture": "nmt",
    "batch_size": 128,
    "epochs": 16,
    "min_steps": 150,
    "validations": 5,
    "optimizer": MUON,
    "dropout": {"hidden": 0.15, "regions": 0.15},
    "label_smoothing": 0.1,
}

# Both directions at a constant learning rate, then one direction while the rate decays.
TUNED = TRANSLATION | {"dropout": {"hidden": 0.1}, "split_rate": 0.1, "validations": 1}
BOTH_WAYS = TUNED | {"both_ways": True, "epochs": 9, "optimizer": MUON | {"schedule": "constant"}}
ONE_WAY = TUNED | {"init": "both_ways", "epochs": 18, "optimizer": MUON | {"warmup_steps": 20}}
SYNTHETIC = TUNED | {"init": "translation", "synthetic": True, "epochs": 4, "batch_size": 256}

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
    "architecture": "nmt",
    "batch_size": 64,
    "epochs": 500,
    "patience": 20,
    "optimizer": {
        "learning_rate": 1e-4,
        "beta2": 0.98,
        "clip_norm": 5.0,
        "schedule": "inverse_sqrt",
        "warmup_steps": 4000,
    },
    "dropout": {"hidden": 0.4, "attention": 0.1},
}


def get_config(variant: str = "") -> ConfigDict:
    config = ConfigDict()
    config.model = PAPER_MODEL if variant == "paper" else SMALL_MODEL
    if variant in ("", "paper"):
        config.stages = ("translation",)
        config.translation = PAPER_TRANSLATION if variant == "paper" else TRANSLATION
        return config

    config.stages = ("both_ways", "translation")
    config.both_ways = BOTH_WAYS
    config.translation = ONE_WAY
    config.search = {"beam": 5, "length_penalty": 1.4}
    if variant == "best":
        config.stages += ("synthetic",)
        config.synthetic = SYNTHETIC
    return config
