"""The training loop: a time budget, held-out acceptance, and a state to resume from."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgekit.errors import InputError, NumericalError
from edgekit.exporters.drafts.own_text import Sample
from edgekit.exporters.progress import Advance
from edgekit.exporters.training.student import Student
from edgekit.exporters.training.torch_graph import Tensor
from edgekit.exporters.training.work_folder import replacing

SAVE_SECONDS = 120.0
_SAMPLES_IN_STEP = 2
_HELD_OUT, _MOST_HELD_OUT = 20, 24
_EVALUATIONS = 10
_EVALUATING_SHARE = 0.05  # of the time, at most
_WARM_UP_STEPS = 30
_CPU_STRIDE = 3
"""A CPU unrolls one row in this many. The first level matters most, and so sees nearly twice the text in the time."""


class Fitting:
    def __init__(self, accelerator: Any, student: Student, peak_rate: float, state_path: Path) -> None:
        self._accelerator, self._student, self._peak_rate, self._state_path = (
            accelerator,
            student,
            peak_rate,
            state_path,
        )
        matrices = [tensor for tensor in student.parameters() if tensor.ndim > 1]
        vectors = [tensor for tensor in student.parameters() if tensor.ndim == 1]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, peak_rate, betas=(0.9, 0.98), fused=True)
        self.steps, self.seconds = 0, 0.0
        if state_path.exists():
            try:
                state = torch.load(state_path, map_location="cpu", weights_only=True)
                student.load_state_dict(state["student"])
            except Exception as error:  # of pickle, zip or torch
                raise InputError(f"{state_path} is damaged. Delete it to train from the start.") from error
            optimizer.load_state_dict(state["optimizer"])
            self.steps, self.seconds = state["steps"], state["seconds"]
        self._spread, self._optimizer = accelerator.prepare(student, optimizer)

    def run(self, paths: list[Path], read: Callable[[Path], Sample], seconds: float, advance: Advance) -> list[float]:
        """Gives the share of right first choices at each depth, on samples that it never trains on."""
        count = min(len(paths) // _HELD_OUT + 1, _MOST_HELD_OUT)
        held_out, paths = [read(path) for path in paths[:count]], paths[count:]
        advance(self.seconds)
        try:
            self._fit(paths, read, held_out, seconds, advance)
        except (KeyboardInterrupt, SystemExit):
            self._save()
            raise
        self._save()
        return self._acceptance(held_out)

    def _fit(
        self,
        paths: list[Path],
        read: Callable[[Path], Sample],
        held_out: list[Sample],
        seconds: float,
        advance: Advance,
    ) -> None:
        accelerator = self._accelerator
        saved, evaluation_due = self.seconds, self.seconds + seconds / _EVALUATIONS
        while self.seconds < seconds:
            start = time.monotonic()
            first = (self.steps * accelerator.num_processes + accelerator.process_index) * _SAMPLES_IN_STEP
            self._step(
                [read(_nth(paths, first + index)) for index in range(_SAMPLES_IN_STEP)], 1 - self.seconds / seconds
            )
            note = describe(self._acceptance(held_out)) if self.seconds >= evaluation_due else ""
            # All processes keep one clock, so that they stop at the same step.
            taken = accelerator.reduce(torch.tensor(time.monotonic() - start, device=accelerator.device), "mean").item()
            self.steps, self.seconds = self.steps + 1, self.seconds + taken
            if note:
                evaluation_due = self.seconds + max(seconds / _EVALUATIONS, taken / _EVALUATING_SHARE)
            advance(taken, note)
            if self.seconds - saved >= SAVE_SECONDS:
                self._save()
                saved = self.seconds

    def _step(self, samples: list[Sample], time_left: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = self._peak_rate * min((self.steps + 1) / _WARM_UP_STEPS, time_left)
        stride = _CPU_STRIDE if self._accelerator.device.type == "cpu" else 1
        loss, _ = self._spread(samples, slice(self.steps % stride, None, stride))
        self._accelerator.backward(loss)
        if not self._accelerator.clip_grad_norm_(self._student.parameters(), 1.0).isfinite():
            raise NumericalError(f"Training diverged at step {self.steps}. The last saved state is kept.")
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _acceptance(self, samples: list[Sample]) -> list[float]:
        with torch.no_grad():
            counts: Tensor = self._student(samples)[1]
        return list((counts[:, 0] / counts[:, 1]).tolist())

    def _save(self) -> None:
        if self._accelerator.is_main_process:
            state = {"student": self._student.state_dict(), "optimizer": self._optimizer.state_dict()}
            with replacing(self._state_path) as partial:
                torch.save(state | {"steps": self.steps, "seconds": self.seconds}, partial)


def describe(acceptance: list[float]) -> str:
    return "held-out acceptance " + ", ".join(f"{share:.0%}" for share in acceptance)


def _nth(paths: list[Path], index: int) -> Path:
    """Each pass has an order of its own, which a resumed run finds again."""
    done, place = divmod(index, len(paths))
    return paths[int(np.random.default_rng(done).permutation(len(paths))[place])]
