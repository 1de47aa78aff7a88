"""The cuda backend without a session around it."""

import shutil
from contextlib import closing

from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions, Segment
from edgekit.runtimes.backends.cuda import compiler
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import E8M0, FP4, FP8, FP32, INT3, INT4, INT5, INT6, IQ4, UINT2, UINT4, UINT5
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import TARGET

COVERING_FORMATS = [
    WeightFormat(INT5, 64),
    WeightFormat(INT6, 128),
    WeightFormat(INT4, 32, has_zero_points=True),
    WeightFormat(FP8, 32, scale_type=FP32),
    WeightFormat(FP4, 16, scale_type=FP8),
    WeightFormat(FP4, 32, scale_type=E8M0),
    WeightFormat(IQ4, 32),
    WeightFormat(UINT5, 32),
    WeightFormat(UINT2, 16, scale_type=UINT4),
    WeightFormat(INT3, 16, scale_type=INT6),
]
"""With the usual INT4, INT8 and fp16, these have every width, group size and kind of code, scale and offset."""


def open_cuda(folder, context=512):
    return closing(open_backend("cuda", Bundle(folder), BackendOptions(context, threads=1)))


def plant(folder, monkeypatch, file, sound, faulty):
    """From now on the kernels are compiled from a copy with this change."""
    copy = shutil.copytree(compiler.SOURCES, folder / "kernels")
    source = (copy / file).read_text()
    assert source.count(sound) == 1, f"{file} has changed"
    (copy / file).write_text(source.replace(sound, faulty))
    monkeypatch.setattr(compiler, "SOURCES", copy)


def all_logits(backend, tokens):
    return backend.extend(TARGET, backend.new_sequence(TARGET), tokens)


def logits_in_one_run(backend, tokens, selected):
    return backend.run(TARGET, [Segment.chain(backend.new_sequence(TARGET), tokens, selected)])[0].logits
