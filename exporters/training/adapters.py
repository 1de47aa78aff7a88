"""Adapters for recovery, such as LoRA (Hu et al., 2021), and the student that distils the original into them."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from edgekit.exporters.calibration.stages import Batch, Network, run_stage
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.pruning.sparsity import best_two_of_four
from edgekit.exporters.synthetic_text import Sample
from edgekit.runtimes.ir.operations.definition import Tensor
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight, as_floats

_RANK = 32
_RESCALING_RANK = 4
_RESCALING_INIT = 0.5


class LoraAdapter(torch.nn.Module):  # type: ignore[misc]
    """weight + up @ down, on the weights that 2:4 sparsity has kept if `is_sparse`."""

    def __init__(self, weight: Weight, device: object, is_sparse: bool) -> None:
        super().__init__()
        self._frozen = torch.tensor(as_floats(weight), device=device)
        self._mask = best_two_of_four(self._frozen.abs()) if is_sparse else None
        self._sizes = self._frozen.square().mean(1, keepdim=True).sqrt()
        """Each row's RMS, which scales its update, so that it learns at a rate that suits its size."""
        self.up = torch.nn.Parameter(torch.zeros(len(self._frozen), _RANK, device=device))
        self.down = torch.nn.Parameter(torch.randn(_RANK, weight.shape[1]).to(device) / _RANK**0.5)

    def forward(self, x: Tensor) -> Tensor:
        if self._mask is not None:
            return functional.linear(x, self._merged())
        return torch.addmm(functional.linear(x, self._frozen), x @ self.down.T, (self.up * self._sizes).T)

    def merged(self) -> LazyWeight:
        return LazyWeight.of(self._merged().detach().cpu().numpy())

    def _merged(self) -> Tensor:
        change = self.up * self._sizes @ self.down
        return self._frozen + (change if self._mask is None else change * self._mask)


class ScaleAdapter(torch.nn.Module):  # type: ignore[misc]
    """scales * (1 + up @ down). The codes stay, since requantizing would undo as much as training gains."""

    def __init__(self, weight: QuantizedMatrix, device: object, by_row: bool) -> None:
        super().__init__()
        self._weight, groups = weight, 1 if by_row else weight.float_scales.shape[1]
        self._frozen = torch.tensor(as_floats(weight), device=device).unflatten(1, (groups, -1))
        self.up = torch.nn.Parameter(torch.zeros(len(self._frozen), _RESCALING_RANK, device=device))
        self.down = torch.nn.Parameter(torch.randn(_RESCALING_RANK, groups).to(device) * _RESCALING_INIT)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, (self._frozen * self._factors()[..., None]).flatten(1))

    def merged(self) -> LazyWeight:
        return LazyWeight.of(self._weight.scaled(self._factors().detach().cpu().numpy()))

    def _factors(self) -> Tensor:
        change = (self.up @ self.down).float()  # next to 1, bf16 would lose it
        return (1 + change).clamp(0.25, 4)


class RecoveryStudent(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: Network, adapters: dict[str, LoraAdapter | ScaleAdapter], teacher: Network) -> None:
        """Samples must hold the teacher's last hidden states, from which its head gives the logits to match."""
        super().__init__()
        self._network, self._adapters, self._teacher = network, adapters, teacher
        self._teacher_weights = teacher.load(teacher.head)
        self._weights: dict[str, Tensor] = dict(adapters)
        for stage in network.stages:  # `load` leaves a mapped table on disk
            missing = tuple(name for name in stage.weights if name not in self._weights)
            self._weights |= network.load(replace(stage, weights=missing))
        self._registered = torch.nn.ModuleList(adapters.values())

    def forward(self, samples: list[Sample], unrolled: slice | None = None) -> tuple[Tensor, Tensor]:
        """The mean KL divergence, and [[its sum, the tokens]]."""
        total, count, network = 0.0, 0, self._network
        for sample in samples:
            tokens = network.tensor(sample.tokens[:-1]).long()
            batch = Batch(tokens, torch.arange(len(tokens), device=tokens.device))
            head, states = self._teacher.head, network.tensor(sample.features.astype(np.float32))
            wanted = run_stage(head, self._teacher_weights, batch, states)[head.block.output].float().log_softmax(1)
            stream: Tensor = None
            for stage in network.stages:
                stream = run_stage(stage, self._weights, batch, stream)[stage.block.output]
            total += functional.kl_div(stream.float().log_softmax(1), wanted, reduction="sum", log_target=True)
            count += len(tokens)
        return total / count, network.tensor([[torch.as_tensor(total).item(), count]])

    def describe(self, divergence: list[float]) -> str:
        return f"held-out KL divergence {divergence[0]:.3f}"

    def merged(self) -> dict[str, LazyWeight]:
        """The merged weights. It frees each adapter as it goes, so that the model is never held twice."""
        self._registered, weights = None, {}
        for name in list(self._adapters):
            del self._weights[name]
            weights[name] = self._adapters.pop(name).merged()
        return weights
