import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from edgekit.cli import options
from edgekit.profiles.atomic_files import path_error
from edgekit.runtimes.backends import BACKENDS, check_backend_choice
from edgekit.runtimes.option_checks import format_size

_UNKNOWN = "unknown"


def doctor(
    backend: Annotated[str, Option(help="Try only this one.")] = "auto",
    gpu: Annotated[int | None, Option(help="Try this GPU, counted from 0. Default: the first.")] = None,
    as_json: options.Json = False,
) -> None:
    """Describe this machine, run a tiny model on each backend, and say how to mend those that fail."""
    # Imported here so that other commands do not pay for NVML.
    from edgekit.doctor.machine import describe_machine
    from edgekit.doctor.tiny_model import export_tiny_model
    from edgekit.doctor.trial import FAILS, WORKS, try_backend

    check_backend_choice(backend, gpu)
    facts, findings = describe_machine(), {}
    if not as_json:
        print(*machine_lines(facts), "", sep="\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        try:
            bundle = export_tiny_model(Path(folder))
        except OSError as error:
            raise path_error(f"Cannot write a test model to {folder}", error) from error
        for name in BACKENDS if backend == "auto" else [backend]:
            found = findings[name] = try_backend(name, bundle, gpu)
            if not as_json:
                remedy = f"\n{'':<19}Run: {found.command}" if found.command else ""
                print(f"{name:<10} {found.status:<7} {found.detail}{remedy}", flush=True)
    if as_json:
        print(json.dumps(facts | {"backends": {name: asdict(found) for name, found in findings.items()}}))
    statuses = {found.status for found in findings.values()}
    if FAILS in statuses or WORKS not in statuses:
        raise Exit(1)


def machine_lines(facts: dict[str, Any]) -> list[str]:
    lines = []
    if board := facts["board"]:
        lines += [
            ("board", board["module"] or board["model"] or "a Jetson whose device tree is hidden, as in a container"),
            ("JetPack", f"{board['jetpack'] or _UNKNOWN} (L4T {board['l4t'] or _UNKNOWN})"),
            ("power mode", _power_mode(board["power_mode"])),
        ]
    lines += [
        ("processor", f"{facts['processor']}, {facts['threads']} threads"),
        ("memory", f"{_size(facts['memory_bytes'])}, {_size(facts['available_bytes'])} available"),
        ("system", f"Linux {facts['kernel'] or _UNKNOWN} on {facts['architecture']}, Python {facts['python']}"),
        ("driver", f"runs CUDA {facts['driver_cuda']}" if facts["driver_cuda"] else "none"),
        *((f"GPU {index}", _gpu(gpu)) for index, gpu in enumerate(facts["gpus"])),
        ("libraries", ", ".join(f"{name} {version}" for name, version in facts["libraries"].items())),
    ]
    return [f"{name:<10} {value}" for name, value in lines]


def _power_mode(mode: dict[str, Any] | None) -> str:
    if not mode:
        return _UNKNOWN
    limit = f", GPU at up to {mode['gpu_limit_hz'] // 10**6} MHz" if mode["gpu_limit_hz"] else ""
    return f"{mode['name'] or _UNKNOWN} (id {mode['id']}){limit}"


def _gpu(gpu: dict[str, Any]) -> str:
    name, capability, driver = (gpu[key] or _UNKNOWN for key in ("name", "capability", "driver"))
    return f"{name}, compute capability {capability}, memory {_size(gpu['memory_bytes'])}, driver {driver}"


def _size(size: int | None) -> str:
    return _UNKNOWN if size is None else format_size(size)
