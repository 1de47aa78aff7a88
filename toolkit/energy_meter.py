"""Measures power while generating, for joules per token."""

from collections.abc import Iterator
from contextlib import contextmanager

from typing_extensions import Unpack

from edgekit.model import Model
from edgekit.profiles.energy import Sensor, board_sensor, gpu_sensor
from edgekit.runtimes.backends import BACKENDS
from edgekit.runtimes.backends.cuda.driver import Driver
from edgekit.runtimes.backends.cuda.gpu import bus_id
from edgekit.runtimes.decoding.result import Result
from edgekit.runtimes.options import GenerationOptions
from edgekit.runtimes.text.messages import Prompt


@contextmanager
def open_sensor(backend: str, gpu: int | None) -> Iterator[Sensor | None]:
    """The board's power sensor, or else the GPU's if the backend runs on it."""
    if (sensor := board_sensor()) or not BACKENDS[backend].uses_gpu:
        yield sensor
    else:
        with gpu_sensor(lambda: bus_id(Driver(), gpu or 0)) as sensor:
            yield sensor


def generate_metered(
    model: Model, sensor: Sensor | None, prompt: Prompt, **options: Unpack[GenerationOptions]
) -> tuple[Result, float | None]:
    """Returns the result and the mean watts of decoding, from the first piece of text on."""
    if not sensor:
        return model.generate(prompt, **options), None
    stream = model.stream(prompt, **options)
    next(stream, None)
    is_over = stream.result is not None
    with sensor.watch() as reading:
        for _ in stream:
            pass
    assert stream.result
    return stream.result, None if is_over else reading.watts
