"""The cuda backend without a session around it."""

from contextlib import closing

from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions, Segment
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.graph import TARGET


def open_cuda(folder, context=512):
    return closing(open_backend("cuda", Bundle(folder), BackendOptions(context, threads=1)))


def all_logits(backend, tokens):
    return backend.extend(TARGET, backend.new_sequence(TARGET), tokens)


def logits_in_one_run(backend, tokens, selected):
    return backend.run(TARGET, [Segment.chain(backend.new_sequence(TARGET), tokens, selected)])[0].logits
