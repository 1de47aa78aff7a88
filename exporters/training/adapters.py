"""Adapters for recovery, such as LoRA (Hu et al., 2021), and the student that distils the original into them."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from edgekit.exporters.calibration.stages import Batch, Network, run_stage
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.pruning.sparsity import best_two_of_four
from edgekit.exporters.synthetic_text import Sample
from edgekit.exporters.torch_graph import by_expert
from edgekit.runtimes.ir.operations.definition import Tensor
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight, as_floats

_RANK = 32
_RESCALING_RANK = 4
_RESCALING_INIT = 0.5


class Adapter(torch.nn.Module, ABC):  # type: ignore[misc]
    """A frozen matrix and two factors. Each routed expert has its own, and a plain matrix is as one expert."""

    def __init__(self, weight: Weight, experts: int, device: object, down: Tensor) -> None:
        super().__init__()
        self._frozen = torch.tensor(as_floats(weight), device=device).unflatten(0, (experts, -1))
        self.up = torch.nn.Parameter(torch.zeros(*self._frozen.shape[:2], down.shape[1], device=device))
        self.down = torch.nn.Parameter(down.to(device))

    def forward(self, x: Tensor, routes: Tensor = None) -> Tensor:
        ups, downs = self.up.unbind(), self.down.unbind()  # once, since each index's gradient would be whole

        def multiply(expert: int, rows: Tensor) -> Tensor:
            return self._multiply(rows, expert, ups[expert], downs[expert])

        return multiply(0, x) if routes is None else by_expert(x, self._frozen.shape[2], routes, multiply)

    @abstractmethod
    def merged(self) -> LazyWeight: ...

    @abstractmethod
    def _multiply(self, x: Tensor, expert: int, up: Tensor, down: Tensor) -> Tensor: ...


class LoraAdapter(Adapter):
    """weight + up @ down, on the weights that 2:4 sparsity has kept if `is_sparse`."""

    def __init__(self, weight: Weight, experts: int, device: object, is_sparse: bool) -> None:
        super().__init__(weight, experts, device, torch.randn(experts, _RANK, weight.shape[1]) / _RANK**0.5)
        self._mask = torch.stack([best_two_of_four(each.abs()) for each in self._frozen]) if is_sparse else None
        self._sizes = self._frozen.square().mean(2, keepdim=True).sqrt()
        """Each row's RMS, which scales its update, so that it learns at a rate that suits its size."""

    def merged(self) -> LazyWeight:
        return LazyWeight.of(self._merged(slice(None), self.up, self.down).detach().flatten(0, 1).cpu().numpy())

    def _multiply(self, x: Tensor, expert: int, up: Tensor, down: Tensor) -> Tensor:
        if self._mask is not None:
            return functional.linear(x, self._merged(expert, up, down))
        return torch.addmm(functional.linear(x, self._frozen[expert]), x @ down.T, (up * self._sizes[expert]).T)

    def _merged(self, experts: int | slice, up: Tensor, down: Tensor) -> Tensor:
        change = up * self._sizes[experts] @ down
        return self._frozen[experts] + (change if self._mask is None else change * self._mask[experts])


class ScaleAdapter(Adapter):
    """scales * (1 + up @ down). The codes stay, since requantizing would undo as much as training gains."""

    def __init__(self, weight: QuantizedMatrix, experts: int, device: object, by_row: bool) -> None:
        groups = 1 if by_row else weight.float_scales.shape[1]
        super().__init__(weight, experts, device, torch.randn(experts, _RESCALING_RANK, groups) * _RESCALING_INIT)
        self._weight = weight

    def merged(self) -> LazyWeight:
        factors = self._factors(self.up, self.down).detach().flatten(0, 1)
        return LazyWeight.of(self._weight.scaled(factors.cpu().numpy()))

    def _multiply(self, x: Tensor, expert: int, up: Tensor, down: Tensor) -> Tensor:
        by_group = self._frozen[expert].unflatten(1, (down.shape[1], -1))
        return functional.linear(x, (by_group * self._factors(up, down)[..., None]).flatten(1))

    @staticmethod
    def _factors(up: Tensor, down: Tensor) -> Tensor:
        change = (up @ down).float()  # next to 1, bf16 would lose it
        return (1 + change).clamp(0.25, 4)


class RecoveryStudent(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: Network, adapters: dict[str, Adapter], teacher: Network) -> None:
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
