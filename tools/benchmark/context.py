"""The inputs and options that all benchmarks share, and the files that they derive from them."""

import dataclasses
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tools.benchmark.stages import SIZES, STAGES, SizedStage
from tools.benchmark.timing import Measurement, measure_module
from tools.benchmark.training_job import WorkloadSpec
from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.splits import Split
from vgmt_jax.text_files import encode_lines
from vgmt_jax.tokenization.tokenizer import EOS, Tokenizer

if TYPE_CHECKING:
    from vgmt_jax.model_io import ModelMetadata

VGMT_MODULE = "vgmt_jax.main"


@dataclasses.dataclass(frozen=True)
class BenchmarkContext:
    """The values of the command-line flags, and a scratch directory."""

    data: Path  # Multi30k
    scratch: Path
    runs: Path = Path("runs")  # contains the work directories `transformer`, `vtlm` and `imagit`
    features: Path = Path("features")  # the feature store that those runs trained on
    images: Path = Path("images")  # a directory of image files
    round_count: int = 3
    precision: str = "auto"  # of training
    stages: Sequence[str] = tuple(STAGES)
    sizes: Sequence[str] = SIZES
    overrides: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of each stage's config
    reference: Path | None = None  # a checkout of commit c0f3a7b
    all_shapes: bool = False  # whether every shape is compiled for the H100
    skip_compiled: bool = False  # whether eager PyTorch is the only training baseline

    @property
    def stdout_path(self) -> Path:
        return self.scratch / "stdout"

    @property
    def compilation_cache(self) -> Path:
        return self.scratch / "compiled"

    def list_stages(self) -> list[SizedStage]:
        """Returns each selected stage at each selected size."""
        return [SizedStage(title, size) for size in self.sizes for title in self.stages]

    def get_workload_spec(self, stage: SizedStage) -> WorkloadSpec:
        """Returns the spec from which the baseline's job for `stage` is built."""
        return WorkloadSpec(
            stage.config, stage.name, self.precision, self.data, self.scratch, dict(self.overrides)
        )

    def read_split(self, name: str, *, with_images: bool = False) -> Split:
        """Reads an English-German split. `with_images` keeps only sentences that have features."""
        corpus = Corpus(self.data, "en", "de")
        if with_images:
            return corpus.read(name, FeatureStore(self.features), "skip")
        return corpus.read(name, None, "text_only")

    def get_model_directory(self, run_name: str) -> Path:
        return self.runs / run_name / "model"

    def write_lines(self, name: str | Path, lines: Sequence[str]) -> Path:
        """Writes a text file in the scratch directory, and returns its path."""
        path = self.scratch / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_lines(lines))
        return path

    def run_vgmt(self, *arguments: object) -> Measurement:
        """Runs and measures a `vgmt` command. Its output goes to `stdout_path`."""
        return measure_module([VGMT_MODULE, *arguments], self.stdout_path)

    def clear_compilation_cache(self) -> None:
        shutil.rmtree(self.compilation_cache, ignore_errors=True)

    def export_model(self, model: Path, export_format: str) -> Path:
        """Exports a model directory once, and returns the export's directory."""
        output = self.scratch / f"{model.parent.name}-{export_format}"
        if not output.exists():
            flags = [f"--model={model}", f"--output={output}", f"--format={export_format}"]
            self.run_vgmt("export", *flags)
        return output


def write_random_model(template: Path, output: Path, **overrides: int) -> None:
    """Writes a paper-size model with random weights, which always decodes to the length limit.

    Args:
        template: The model directory that supplies the vocabulary and metadata.
        output: The model directory to write.
        **overrides: Fields of the Transformer's settings, such as `width`.
    """
    import msgspec

    from vgmt_jax.experiment.config import load_config, parse_experiment
    from vgmt_jax.model_io import TrainedModel

    trained = TrainedModel.load(template)
    experiment = parse_experiment(load_config("transformer:paper"))
    settings = msgspec.structs.replace(experiment.model, **overrides)
    spec = msgspec.structs.replace(trained.metadata.model, transformer=settings)
    metadata = msgspec.structs.replace(trained.metadata, model=spec)
    save_random_model(metadata, trained.tokenizer, output)


def save_random_model(metadata: ModelMetadata, tokenizer: Tokenizer, output: Path) -> None:
    """Writes a model with random weights that never generates `</s>`."""
    import jax

    from vgmt_jax.model_io import TrainedModel
    from vgmt_jax.models.architectures import build_model

    variables = jax.tree.map(np.array, build_model(metadata.model).init_variables(0))
    variables["params"]["word_bias"][EOS] = -100
    TrainedModel(metadata, tokenizer, variables).save(output)
