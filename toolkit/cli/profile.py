"""edgekit profile"""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from edgekit import api
from edgekit.cli import options
from edgekit.cli.tables import print_table
from edgekit.errors import InputError
from edgekit.profiles.profile import Profile, saved_profiles
from edgekit.runtimes.session import Session


def profile(
    model: Annotated[str | None, Argument(metavar="[MODEL]", help="Without it, show every saved profile.")] = None,
    redo: Annotated[bool, Option("--redo", help="Measure MODEL again.")] = False,
    backend: options.Backend = "auto",
    context: options.Context = None,
    threads: options.Threads = None,
    gpu: options.Gpu = None,
    as_json: options.Json = False,
) -> None:
    """Show or measure what a step costs on this device."""
    if model is not None:
        session = Session(api.find_bundle(model), backend, context, threads, gpu=gpu, redo_profile=redo)
        session.backend.close()
        profiles = [session.profile]
    elif redo:
        raise InputError("A profile belongs to a model. Name it: edgekit profile MODEL --redo")
    else:
        profiles = saved_profiles()
    if as_json:
        print(json.dumps({"profiles": [asdict(found) for found in profiles]}))
        return
    for found in profiles:
        _print_profile(found)
    if not profiles:
        print("Nothing has been measured yet. `edgekit profile MODEL` does it, and so does a model's first run.")


def _print_profile(found: Profile) -> None:
    print(f"{found.bundle}\n{found.device}: {found.backend} backend ({found.kernels}), {found.threads} threads")
    print(f"Memory reads at {found.bytes_per_second / 1e9:.1f} GB/s.\n")
    rows = [
        [str(size), *(text for times in (found.seconds, found.seconds_at_context) for text in _cells(times, index))]
        for index, size in enumerate(found.tree_sizes)
    ]
    print_table(["tree\nsize", "empty\ncache", "plain\nsteps", f"{found.context}\ncached", "plain\nsteps"], rows)
    print()


def _cells(times: list[float], index: int) -> tuple[str, str]:
    return f"{times[index] * 1e3:.2f} ms", f"{times[index] / times[0]:.2f}"
