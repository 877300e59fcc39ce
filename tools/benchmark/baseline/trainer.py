"""The PyTorch training step of each benchmarked architecture."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

from tools.benchmark.baseline import imagit
from tools.benchmark.baseline.muon import Float32Muon
from tools.benchmark.baseline.transformer import (
    MaskedStates,
    Transformer,
    Weights,
    apply_linear,
    concatenate_states,
)
from tools.benchmark.training_job import BaselineBatch, BaselineJob, OptimizerGroup, StepResult

type Losses = dict[str, Tensor]


class _ClippedOptimizer(NamedTuple):
    optimizer: torch.optim.Optimizer
    params: list[Tensor]
    clip_norm: float


class Trainer:
    """Trains the model of `job` on the default device.

    Args:
        job: The model, its optimizers and its batches.
        fused: Whether to use PyTorch's fused attention kernel.
        compiled: Whether to use `torch.compile`.
        dropout: False disables all dropout.
    """

    def __init__(
        self, job: BaselineJob, *, fused: bool, compiled: bool = False, dropout: bool = True
    ) -> None:
        self.job = job
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self.device = accelerator or torch.device("cpu")
        self.weights: Weights = {}
        self._params = {path: self._add_weight(path, array) for path, array in job.weights.items()}
        config = job.config
        if not dropout:
            config = config._replace(hidden_dropout=0.0, attention_dropout=0.0, region_dropout=0.0)
        self.transformer = Transformer(self.weights, config, fused=fused, compiled=compiled)
        self._optimizers = [
            [optimizer for group in groups for optimizer in self._create_optimizers(group)]
            for groups in job.updates
        ]
        self._generate_features = imagit.generate_features
        if compiled:  # not `dynamic`: Inductor fails on wide convolutions with all-symbolic sizes
            self._generate_features = torch.compile(imagit.generate_features)
        if "captioner" in self.weights:
            self._captioner = imagit.Captioner(self.weights["captioner"])
        # Each yields one update's losses at a time, so the next sees the updated weights.
        self._compute_losses = {
            "masked_lm": self._compute_masked_lm_losses,
            "nmt": self._compute_nmt_losses,
            "mmt": self._compute_mmt_losses,
            "imagit": self._compute_imagit_losses,
        }[job.architecture]

    def train_step(self, batch: BaselineBatch) -> None:
        """Applies each update once. The device may still be running when it returns."""
        for _, optimizers in self._compute_gradients(batch):
            for optimizer, params, clip_norm in optimizers:
                if clip_norm:
                    torch.nn.utils.clip_grad_norm_(params, clip_norm)
                optimizer.step()

    def convert_batch(self, batch: BaselineBatch) -> BaselineBatch:
        """Returns `batch` as host tensors, which are pinned for a GPU, as a data loader's are."""
        batch = tree_map(torch.as_tensor, batch)
        return tree_map(Tensor.pin_memory, batch) if self.device.type == "cuda" else batch

    def move_to_device(self, batch: BaselineBatch) -> BaselineBatch:
        """Copies the arrays or tensors that are not on the device yet."""
        return tree_map(lambda x: torch.as_tensor(x).to(self.device, non_blocking=True), batch)

    def clear_gradients(self) -> None:
        """Frees the gradients of the last step."""
        for param in self._params.values():
            param.grad = None

    def synchronize(self) -> None:
        """Waits until the device has finished all steps."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def count_flops(self, batch: BaselineBatch) -> int:
        """Returns the matmul FLOPs of a step's forward and backward passes."""
        with FlopCounterMode(display=False) as counter:
            self.evaluate_step(batch)
        return counter.get_total_flops()

    def evaluate_step(self, batch: BaselineBatch) -> StepResult:
        """Returns a step's result, without changing the weights."""
        update_losses = [losses for losses, _ in self._compute_gradients(batch)]
        params = [param for optimizer in self._optimizers[-1] for param in optimizer.params]
        grads = [param.grad for param in params if param.grad is not None]
        values = {name: loss.item() for losses in update_losses for name, loss in losses.items()}
        return StepResult(values, torch.nn.utils.get_total_norm(grads).item())

    def _compute_gradients(
        self, batch: BaselineBatch
    ) -> Iterator[tuple[Losses, list[_ClippedOptimizer]]]:
        """Runs each update's backward pass, and yields its losses and optimizers."""
        update_losses = self._compute_losses(self.move_to_device(batch))
        use_autocast = self.job.precision == "bfloat16"
        for optimizers in self._optimizers:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=use_autocast):
                losses = next(update_losses)
            for optimizer, _, _ in optimizers:
                optimizer.zero_grad()
            total = sum(self.job.loss_weights.get(name, 1) * loss for name, loss in losses.items())
            total.backward()
            yield losses, optimizers

    def _compute_masked_lm_losses(self, batch: BaselineBatch) -> Iterator[Losses]:
        """Computes logits only for the positions that have a label."""
        model, region_count = self.transformer, batch["regions"]["mask"].shape[1]
        regions = model.embed_regions(batch["regions"], batch["masked_regions"])
        text = model.embed_tokens("encoder", batch["source"])
        x = model.encode(concatenate_states(regions, text)).vectors
        targets = batch["region_targets"]
        logits = apply_linear(self.weights["label_head"], x[:, :region_count][targets["indices"]])
        yield {
            "word": self._compute_token_loss("encoder", x[:, region_count:], batch),
            "label": functional.cross_entropy(logits, targets["labels"]),
        }

    def _compute_nmt_losses(self, batch: BaselineBatch) -> Iterator[Losses]:
        text = self.transformer.embed_tokens("encoder", batch["source"])
        yield {"translation": self._compute_translation_loss(self.transformer.encode(text), batch)}

    def _compute_mmt_losses(self, batch: BaselineBatch) -> Iterator[Losses]:
        regions = self.transformer.embed_regions(batch["regions"])
        text = self.transformer.embed_tokens("encoder", batch["source"])
        memory = self.transformer.encode(concatenate_states(regions, text))
        yield {"translation": self._compute_translation_loss(memory, batch)}

    def _compute_imagit_losses(self, batch: BaselineBatch) -> Iterator[Losses]:
        """Shares one pass through the encoder and the generator between both updates."""
        model, source = self.transformer, batch["source"]
        discriminator, whitening = self.weights["discriminator"], self.weights["whitening"]
        text = model.encode(model.embed_tokens("encoder", source))
        sentences = text.vectors[:, 0]
        generated, kl_loss = self._generate_features(
            self.weights["generator"], text, batch["z"], batch["epsilon"]
        )
        real = (batch["regions"]["features"].float() - whitening["mean"]) @ whitening["projection"]
        yield imagit.compute_discriminator_losses(
            discriminator, real, generated.detach(), sentences
        )

        pooled, captioner, targets = (
            generated.mean(dim=1),
            self._captioner,
            batch["caption_targets"],
        )
        caption_states = captioner(pooled, source["token_ids"][:, :-1])[targets["indices"]]
        output_layer = captioner.token_embedding, captioner.weights["word_bias"]
        margin = self.job.loss_weights["margin"]
        yield {
            "translation": self._compute_translation_loss(self._aggregate(text, generated), batch),
            "adversarial": imagit.compute_adversarial_loss(discriminator, generated, sentences),
            "captioning": model.compute_token_loss(
                caption_states, *output_layer, targets["labels"]
            ),
            "kl": kl_loss,
            "ranking": imagit.compute_ranking_loss(pooled, real.float().mean(dim=1), margin),
        }

    def _aggregate(self, text: MaskedStates, generated: Tensor) -> MaskedStates:
        """Queries are [visual; text]; keys and values are text only."""
        model, weights = self.transformer, self.weights["aggregation"]
        visual = apply_linear(weights["projector"], generated)
        visual = functional.dropout(visual, model.config.region_dropout)
        visual_states = MaskedStates(visual, text.mask.new_ones(visual.shape[:2]))
        queries = concatenate_states(visual_states, text)
        x = model.apply_encoder_layer(weights["layer"], queries.vectors, text.mask, text.vectors)
        return MaskedStates(model.apply_final_norm(weights, x), queries.mask)

    def _compute_translation_loss(self, memory: MaskedStates, batch: BaselineBatch) -> Tensor:
        x = self.transformer.decode(memory, batch["target"])
        return self._compute_token_loss("decoder", x, batch)

    def _compute_token_loss(self, stack: str, x: Tensor, batch: BaselineBatch) -> Tensor:
        output_layer = self.transformer.get_token_embedding(stack), self.weights["word_bias"]
        targets = batch["token_targets"]
        return self.transformer.compute_token_loss(
            x[targets["indices"]], *output_layer, targets["labels"], self.job.label_smoothing
        )

    def _add_weight(self, path: str, array: np.ndarray) -> Tensor:
        """Adds a frozen parameter to `self.weights`, and returns it."""
        *module_names, name = path.split("/")
        tensor = torch.tensor(np.ascontiguousarray(array), device=self.device)
        if name == "kernel":
            tensor = tensor.flatten(1)  # Muon needs a matrix, also for a convolution
        weights = self.weights
        for module_name in module_names:
            weights = weights.setdefault(module_name, {})
        weights[name] = torch.nn.Parameter(tensor, requires_grad=False)
        return weights[name]

    def _create_optimizers(self, group: OptimizerGroup) -> list[_ClippedOptimizer]:
        """Unfreezes the group's parameters. Kernels use Muon if it is enabled, the rest Adam."""
        adam_params, muon_params = [], []
        for path, param in self._params.items():
            if path.split("/")[0] not in group.submodules:
                continue
            param.requires_grad_()
            if group.muon_learning_rate and path.endswith("kernel"):
                muon_params.append(param)
            else:
                adam_params.append(param)
        adam = torch.optim.Adam(
            adam_params,
            group.learning_rate,
            group.betas,
            fused=True,
            capturable=self.device.type == "cuda",
        )
        optimizers = [_ClippedOptimizer(adam, adam_params, group.clip_norm)]
        if muon_params:
            muon_type = Float32Muon if self.job.precision == "float32" else torch.optim.Muon
            muon = muon_type(muon_params, group.muon_learning_rate, weight_decay=group.weight_decay)
            optimizers.append(_ClippedOptimizer(muon, muon_params, group.clip_norm))
        return optimizers
