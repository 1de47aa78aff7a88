"""The tasks of an experts' matmul, as kernels/cuda/tasks.cuh describes them."""

import ctypes

import numpy as np

from edgekit.runtimes.backends.cuda.arguments import TASK_SLOTS, Task
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import Experts
from edgekit.runtimes.ir.operations.experts import MOST_CHOSEN
from edgekit.runtimes.ir.shapes import Value

TASK_BYTES = ctypes.sizeof(Task)


def experts_of(routes: Value) -> Experts:
    return Experts(routes.experts, routes.width // 2)


def most_tasks(experts: Experts, rows: int) -> int:
    slots = rows * experts.chosen
    return min(slots, experts.total + slots // TASK_SLOTS * (rows > TASK_SLOTS))


def random_tasks(experts: Experts, rows: int) -> Array:
    """Those of rows that choose evenly, to time a matmul with."""
    ids = np.random.default_rng(0).random((rows, experts.total)).argsort(axis=1)[:, : experts.chosen]
    tasks, found = np.zeros((most_tasks(experts, rows), TASK_BYTES // 4), np.int32), 0
    for expert in np.unique(ids):
        members = np.argwhere(ids == expert) @ [MOST_CHOSEN, 1]
        for part in np.split(members, range(TASK_SLOTS, len(members), TASK_SLOTS)):
            tasks[found, : 2 + len(part)] = expert, len(part), *part
            found += 1
    return tasks
