"""Runs a command with the host twin in place of NVIDIA's driver and NVRTC.

python tests/twin/run.py [--fast] pytest -m cuda
"""

import hashlib
import importlib.metadata
import os
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
COMPILE = ["g++", "-std=c++20", "-shared", "-fPIC", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing"]
SANITISE = ["-O1", "-g1", "-fsanitize=address,alignment", "-fno-sanitize-recover=all"]


def build(major):
    """The folder of both libraries, which is named after their sources."""
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))
    folder = HERE.parents[1] / "build" / "twin" / hashlib.sha256(sources).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    libraries = {"libcuda.so.1": ["driver", "fibers", "arithmetic"], f"libnvrtc.so.{major}": ["nvrtc"]}
    for name, parts in libraries.items():
        if not (folder / name).exists():
            partial, files = folder / f"{name}.{os.getpid()}", [HERE / f"{part}.cpp" for part in parts]
            flags = ["-O2", "-fno-semantic-interposition", "-fcf-protection=none", f"-Wl,-soname,{name}"]
            subprocess.run([*COMPILE, *flags, *files, "-o", partial], check=True)
            partial.replace(folder / name)
    return folder, [str(folder / name) for name in libraries]


def environment(sanitise):
    major = importlib.metadata.version("cuda-bindings").split(".")[0]
    folder, preloads = build(major)
    if sanitise:
        found = subprocess.run(["g++", "-print-file-name=libasan.so"], check=True, capture_output=True, text=True)
        preloads.insert(0, found.stdout.strip())
    flags = [*(SANITISE if sanitise else ["-O2"]), f"-I{HERE}", "-Wno-narrowing"]
    return {
        **os.environ,
        "LD_PRELOAD": ":".join(preloads),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:allocator_may_return_null=1",
        "EDGEKIT_CACHE": str(folder / ("cache-sanitised" if sanitise else "cache")),
        "EDGEKIT_TENSORRT": "tensorrt",  # the real TensorRT-RTX needs more of a driver than this
        "TWIN_FOLDER": str(folder),
        "TWIN_NVRTC": major,
        "TWIN_COMPILER": shlex.join(["env", "-u", "LD_PRELOAD", *COMPILE, *flags]),
    }


if __name__ == "__main__":
    is_fast = sys.argv[1] == "--fast"
    command = sys.argv[1 + is_fast :]
    os.execvpe(command[0], command, environment(sanitise=not is_fast))
