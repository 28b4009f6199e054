"""The training loop, with validation, early stopping, epoch and time limits, and Ctrl-C handling."""

import math
import time
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from machinear.core import Array, InputError, Remedy, feedback
from machinear.io.parallel import resolve_worker_count
from machinear.tasks.networks.architecture import build_network, compute_receptive_width, compute_row_norms
from machinear.tasks.networks.settings import INTERRUPTED, Conv, Dataset, TrainingSettings

_PROGRESS_TITLE = "Training"
_WARMUP_STEPS = 10  # Adam's moment estimates are unreliable at first.
_ROW_PENALTY = 0.1  # Weight of the group lasso: a few image rows identify a class, and the rest invite overfitting.
_MIN_STEPS_PER_VALIDATION = 64  # These two keep validation a small part of the training time.
_MAX_VALIDATIONS_PER_EPOCH = 4
_BATCH_NORM_MOMENTUM = 0.1  # torch's default.
_MIN_BFLOAT16_CUDA_CAPABILITY = 8  # Ampere.


def select_device(name: str) -> torch.device:
    """Return the torch device for the setting `device`, or raise `InputError` if this machine lacks it."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    has_mps = torch.backends.mps.is_available()
    if name == "auto":
        return torch.device("cuda" if gpu_count else "mps" if has_mps else "cpu")
    device = torch.device(name)
    if (device.type == "cuda" and (device.index or 0) >= gpu_count) or (device.type == "mps" and not has_mps):
        remedy = Remedy("Use {option} cpu.", "--device")
        raise InputError(f"torch {torch.__version__} finds no device {name!r} here.", remedy)
    return device


def _has_native_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware supports bfloat16. Emulation is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= _MIN_BFLOAT16_CUDA_CAPABILITY
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def train_network(dataset: Dataset, settings: TrainingSettings) -> tuple[nn.Sequential, dict[str, Any]]:
    """Return the best network, on the CPU, and its training history. torch's global state is restored."""
    device = select_device(settings.device)
    thread_count = torch.get_num_threads()
    try:
        torch.set_num_threads(thread_count if dataset.jobs is None else resolve_worker_count(dataset.jobs))
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(dataset.seed)
            return _Trainer(dataset, settings, device).train()
    except torch.OutOfMemoryError:
        raise InputError(
            f"{device} ran out of memory at a batch size of {settings.batch}.",
            Remedy("Use a smaller {option} batch=N.", "--set"),
            Remedy("Or use {option} cpu.", "--device"),
        ) from None
    finally:
        torch.set_num_threads(thread_count)


class _Trainer:
    def __init__(self, dataset: Dataset, settings: TrainingSettings, device: torch.device) -> None:
        self._dataset = dataset
        self._settings = settings
        self._device = device
        self._network = build_network(dataset).to(device, memory_format=torch.channels_last)
        prefers_bfloat16 = isinstance(dataset.layers[0], Conv) and _has_native_bfloat16(device)
        self._uses_bfloat16 = prefers_bfloat16 if settings.precision == "auto" else settings.precision == "bfloat16"
        self._optimiser = (
            torch.optim.Adam(self._network.parameters(), settings.rate)
            if settings.optimiser == "adam"
            else torch.optim.SGD(self._network.parameters(), settings.rate, momentum=0.9)
        )
        self._train_indices = np.flatnonzero(~dataset.validation_mask)
        self._validation_indices = np.flatnonzero(dataset.validation_mask)
        self._steps_per_epoch = max(1, len(self._train_indices) // settings.batch)
        self._step_count = 0
        self._recent_losses: list[float] = []  # Of the steps since the last validation.
        self._curve: dict[str, list[float]] = {"epoch": [], "loss": [], "validation_loss": []}
        self._best_weights: dict[str, Tensor] = {}
        self._best_loss = math.inf
        self._best_epoch = 0.0

    @property
    def _epoch(self) -> float:
        return self._step_count / self._steps_per_epoch

    def train(self) -> tuple[nn.Sequential, dict[str, Any]]:
        try:
            stop_reason = self._run_epochs()
        except KeyboardInterrupt:
            if not self._step_count:
                raise
            stop_reason = INTERRUPTED
            feedback.note("Interrupted. Keeping the best network so far; press Ctrl-C again to discard it.")
        if self._recent_losses:
            self._validate()
        feedback.report_progress(_PROGRESS_TITLE, 1, 1)
        if not self._best_weights:
            remedy = Remedy("Use a lower {option} rate=R.", "--set")
            raise InputError(f"Training diverged at a rate of {self._settings.rate:g}.", remedy)
        self._network.load_state_dict(self._best_weights)
        summary = {
            "examples": len(self._train_indices),
            "validation_examples": len(self._validation_indices),
            "device": str(self._device),
            "precision": "bfloat16" if self._uses_bfloat16 else "float32",
            "stopped": stop_reason,
            "best_epoch": round(self._best_epoch, 3),
        }
        return self._network.cpu().eval(), summary | self._curve

    def _run_epochs(self) -> str:
        """Run training steps until a stopping condition holds, and return its name."""
        settings = self._settings
        start_time = time.monotonic()
        progress = 0.0
        patience = settings.patience or max(2, settings.epochs / 3)
        validation_count = min(max(1, self._steps_per_epoch // _MIN_STEPS_PER_VALIDATION), _MAX_VALIDATIONS_PER_EPOCH)
        for batch in self._iter_batches():
            self._run_step(batch, progress)
            if not math.isfinite(self._recent_losses[-1]):
                return "diverged"
            if self._step_count * validation_count % self._steps_per_epoch < validation_count:
                self._validate()
            progress = max(self._epoch / settings.epochs, (time.monotonic() - start_time) / (60 * settings.max_minutes))
            feedback.report_progress(_PROGRESS_TITLE, min(progress, 0.999), 1)
            if progress >= 1:
                break
            if not self._recent_losses and self._epoch - self._best_epoch >= patience:
                return "no more progress"
        return "last epoch" if self._epoch >= settings.epochs else "time limit"

    def _iter_batches(self) -> Iterator[Array]:
        rng = np.random.default_rng(self._dataset.seed)
        for _ in range(self._settings.epochs):
            yield from np.array_split(rng.permutation(self._train_indices), self._steps_per_epoch)

    def _run_step(self, batch: Array, progress: float) -> None:
        if self._settings.optimiser == "adam":
            rate_factor = min((self._step_count + 1) / _WARMUP_STEPS, 1, 2 * (1 - progress))
            self._optimiser.param_groups[0]["lr"] = rate_factor * self._settings.rate
        for module in self._network.train():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                # A cumulative mean at first, so that a short run does not keep the initial statistics.
                module.momentum = max(_BATCH_NORM_MOMENTUM, 1 / (self._step_count + 1))
        self._optimiser.zero_grad()
        loss = self._compute_loss(batch)
        objective = loss
        if self._dataset.is_stationary:
            objective = loss + _ROW_PENALTY * compute_row_norms(self._network).sum()
        objective.backward()
        self._optimiser.step()
        self._recent_losses.append(loss.item())
        self._step_count += 1

    def _compute_loss(self, batch: Array) -> Tensor:
        inputs, targets = self._load_batch(batch)
        with torch.autocast(self._device.type, torch.bfloat16, self._uses_bfloat16):
            outputs = self._network(inputs).float()
        loss_function = nn.functional.mse_loss if self._dataset.targets is None else nn.functional.cross_entropy
        return loss_function(outputs, targets)

    def _load_batch(self, batch: Array) -> tuple[Tensor, Tensor]:
        dataset = self._dataset
        is_augmented = dataset.is_stationary and self._network.training
        if is_augmented:
            crops = sliding_window_view(dataset.inputs, compute_receptive_width(dataset), axis=-1)
            values = crops[batch, :, :, torch.randint(crops.shape[-2], (len(batch),)).numpy()]
        else:
            values = dataset.inputs[batch]
        inputs = torch.from_numpy(values).to(self._device).float()
        if dataset.targets is None:
            return inputs, inputs
        targets = torch.from_numpy(dataset.targets[batch]).float().to(self._device)
        if is_augmented:  # Mixup (Zhang et al., 2018). The batch is shuffled, so neighbours are random pairs.
            weights = torch.rand(len(batch), 1).to(self._device) / 2
            inputs = inputs.lerp(inputs.roll(1, 0), weights[..., None, None])
            targets = targets.lerp(targets.roll(1, 0), weights)
        return inputs, targets

    def _validate(self) -> None:
        """Add a point to the loss curve, and save the weights if their validation loss is the lowest so far."""
        self._network.eval()
        indices = self._validation_indices
        batches = np.array_split(indices, max(1, len(indices) // self._settings.batch))
        with torch.no_grad():
            loss = sum(self._compute_loss(batch).item() * len(batch) for batch in batches) / len(indices)
        train_loss = float(np.mean(self._recent_losses))
        self._recent_losses = []
        if not (math.isfinite(loss) and math.isfinite(train_loss)):
            return
        self._curve["epoch"].append(round(self._epoch, 3))
        self._curve["loss"].append(round(train_loss, 5))
        self._curve["validation_loss"].append(round(loss, 5))
        if loss < self._best_loss:
            self._best_weights = deepcopy(self._network.state_dict())
            self._best_loss = loss
            self._best_epoch = self._epoch
