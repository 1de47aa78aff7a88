"""Runs a command with the host twin in place of NVIDIA's driver and NVRTC.

python tests/twin/run.py [--fast | --races] pytest --cuda

Kernels run under the address sanitiser, under the check for races, or with `--fast` under neither.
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
CHECKS = {
    "memory": ["-O1", "-g1", "-fsanitize=address,alignment", "-fno-sanitize-recover=all"],
    # races.cpp takes the place of the sanitiser's library.
    "races": ["-O1", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "-nodefaultlibs", "-lm"],
    "fast": ["-O2"],
}


def build(major):
    """The folder of both libraries, which is named after their sources."""
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))
    folder = HERE.parents[1] / "build" / "twin" / hashlib.sha256(sources).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    libraries = {"libcuda.so.1": ["driver", "fibers", "races", "arithmetic"], f"libnvrtc.so.{major}": ["nvrtc"]}
    for name, parts in libraries.items():
        if not (folder / name).exists():
            partial, files = folder / f"{name}.{os.getpid()}", [HERE / f"{part}.cpp" for part in parts]
            flags = ["-O2", "-fno-semantic-interposition", "-fcf-protection=none", f"-Wl,-soname,{name}"]
            subprocess.run([*COMPILE, *flags, *files, "-o", partial], check=True)
            partial.replace(folder / name)
    return folder, [str(folder / name) for name in libraries]


def kernel_compiler(check):
    return shlex.join(["env", "-u", "LD_PRELOAD", *COMPILE, *CHECKS[check], f"-I{HERE}", "-Wno-narrowing"])


def environment(check):
    major = importlib.metadata.version("cuda-bindings").split(".")[0]
    folder, preloads = build(major)
    if check == "memory":
        found = subprocess.run(["g++", "-print-file-name=libasan.so"], check=True, capture_output=True, text=True)
        preloads.insert(0, found.stdout.strip())
    return {
        **os.environ,
        "LD_PRELOAD": ":".join(preloads),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:allocator_may_return_null=1",
        "EDGEKIT_CACHE": str(folder / f"cache-{check}"),
        "EDGEKIT_TENSORRT": "tensorrt",  # the real TensorRT-RTX needs more of a driver than this
        "TWIN_FOLDER": str(folder),
        "TWIN_NVRTC": major,
        "TWIN_COMPILER": kernel_compiler(check),
    }


if __name__ == "__main__":
    flag = sys.argv[1] if sys.argv[1] in ("--fast", "--races") else ""
    command = sys.argv[1 + bool(flag) :]
    os.execvpe(command[0], command, environment(flag.removeprefix("--") or "memory"))
