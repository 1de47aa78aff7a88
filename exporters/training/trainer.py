"""The training loop: a time budget, a held-out score, and a state to resume from."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from edgekit.errors import InputError, NumericalError
from edgekit.exporters.progress import Advance
from edgekit.exporters.synthetic_text import Sample
from edgekit.profiles.atomic_files import replacing
from edgekit.profiles.cache import fingerprint
from edgekit.runtimes.ir.operations.definition import Tensor

SAVE_SECONDS = 120.0
LEAST_STEPS = 4
_HELD_OUT, _MOST_HELD_OUT = 20, 24
_EVALUATIONS = 10
_EVALUATING_SHARE = 0.05  # of the time, at most
_CPU_STRIDE = 3
"""A CPU unrolls one row in this many. The first level matters most, and so sees nearly twice the text in the time."""
_Reader = Callable[[Path], Sample]


class Schedule(NamedTuple):
    rate: float
    """The peak learning rate."""
    samples_in_step: int = 2
    warm_up_steps: int = 30
    bf16_on_cpu: bool = False


class Trainer:
    def __init__(self, accelerator: Any, student: Any, schedule: Schedule, state_path: Path) -> None:
        """`student` returns its loss, and rows of [sum, count]. Their ratios are its score, which it can `describe`."""
        self._accelerator, self._student, self._schedule, self._state_path = accelerator, student, schedule, state_path
        matrices = [tensor for tensor in student.parameters() if tensor.ndim > 1]
        vectors = [tensor for tensor in student.parameters() if tensor.ndim == 1]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, schedule.rate, betas=(0.9, 0.98), fused=True)
        self.steps, self.seconds, self._samples = 0, 0.0, ""
        if state_path.exists():
            try:
                state = torch.load(state_path, map_location="cpu", weights_only=True)
                student.load_state_dict(state["student"])
            except PermissionError as error:
                raise InputError(f"Cannot read {state_path}: {error.strerror}.") from error
            except Exception as error:  # of pickle, zip or torch
                raise InputError(f"{state_path} is damaged. Delete it to train from the start.") from error
            optimizer.load_state_dict(state["optimizer"])
            self.steps, self.seconds, self._samples = state["steps"], state["seconds"], state["samples"]
        self._distributed, self._optimizer = accelerator.prepare(student, optimizer)

    def run(self, paths: list[Path], read: _Reader, seconds: float, advance: Advance) -> list[float]:
        """Trains for `seconds`, and returns the score on the held-out samples."""
        samples = fingerprint([path.name for path in paths])  # which are the hashes of their texts
        if self._samples not in ("", samples):
            raise InputError(
                f"The samples in {paths[0].parent} have changed since this run began. "
                f"Put them back, or delete {self._state_path} to train from the start."
            )
        self._samples, held_out = samples, [read(path) for path in held_out_of(paths)]
        paths = paths[len(held_out) :]
        advance(self.seconds)
        try:
            self._fit(paths, read, held_out, seconds, advance)
        except (KeyboardInterrupt, SystemExit):
            self._save()
            raise
        self._save()
        return score(self._student, held_out)

    def _fit(self, paths: list[Path], read: _Reader, held_out: list[Sample], seconds: float, advance: Advance) -> None:
        accelerator, count = self._accelerator, self._schedule.samples_in_step
        saved, evaluation_due = self.seconds, self.seconds + seconds / _EVALUATIONS
        while seconds and (done := min(self.seconds / seconds, self.steps / LEAST_STEPS)) < 1:
            start = time.monotonic()
            first = (self.steps * accelerator.num_processes + accelerator.process_index) * count
            self._step([read(_nth(paths, first + index)) for index in range(count)], 1 - done)
            note = self._student.describe(score(self._student, held_out)) if self.seconds >= evaluation_due else ""
            # All processes keep one clock, so that they stop at the same step.
            taken = accelerator.reduce(torch.tensor(time.monotonic() - start, device=accelerator.device), "mean").item()
            self.steps, self.seconds = self.steps + 1, self.seconds + taken
            if note:
                evaluation_due = self.seconds + max(seconds / _EVALUATIONS, taken / _EVALUATING_SHARE)
            advance(taken, note)
            if self.seconds - saved >= SAVE_SECONDS:
                self._save()
                saved = self.seconds

    def _step(self, samples: list[Sample], share_left: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = self._schedule.rate * min((self.steps + 1) / self._schedule.warm_up_steps, share_left)
        stride = _CPU_STRIDE if self._accelerator.device.type == "cpu" else 1
        with torch.autocast("cpu", torch.bfloat16, enabled=self._schedule.bf16_on_cpu):
            loss, _ = self._distributed(samples, slice(self.steps % stride, None, stride))
        self._accelerator.backward(loss)
        if not self._accelerator.clip_grad_norm_(self._student.parameters(), 1.0).isfinite():
            raise NumericalError(f"Training diverged at step {self.steps}. The last saved state is kept.")
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _save(self) -> None:
        if self._accelerator.is_main_process:
            state = {"student": self._student.state_dict(), "optimizer": self._optimizer.state_dict()}
            state |= {"steps": self.steps, "seconds": self.seconds, "samples": self._samples}
            with replacing(self._state_path) as partial, partial.open("wb") as file:
                try:
                    torch.save(state, file)
                except RuntimeError as error:  # which hides the cause of a failed write
                    raise (error.__context__ or error) from None


def held_out_of(paths: list[Path]) -> list[Path]:
    return paths[: min(len(paths) // _HELD_OUT + 1, _MOST_HELD_OUT)]


def score(student: Any, samples: list[Sample]) -> list[float]:
    with torch.no_grad():
        counts: Tensor = student(samples)[1]
    return list((counts[:, 0] / counts[:, 1]).tolist())


def _nth(paths: list[Path], index: int) -> Path:
    """The sample at this place in the run. Each epoch has its own seeded order, which a resumed run finds again."""
    done, place = divmod(index, len(paths))
    return paths[int(np.random.default_rng(done).permutation(len(paths))[place])]
