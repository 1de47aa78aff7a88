"""Prints those of the given calls that TensorRT's real bindings would not take.

python tensorrt_signatures.py CALLS [BINDINGS SCRATCH]    # without BINDINGS, TensorRT-RTX's
"""

import ctypes
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

ACCEPTED_AS = {"int": "int", "str": "str", "tuple": "dims", "mmap": "buffer", "bytes": "buffer", "Logger": "ilogger"}


def import_without_libraries(bindings, scratch):
    """The bindings install alone, and import once something defines the few functions that they link to."""
    binary = next(bindings.glob("*/tensorrt*.so"))
    needed = re.findall(r"\[(libnv\S+)\]", subprocess.check_output(["readelf", "-d", binary], text=True))
    undefined = subprocess.check_output(["nm", "-D", "--undefined-only", binary], text=True)
    names = [name for name in re.findall(r" U (\w+)$", undefined, re.MULTILINE) if "Py" not in name]
    (scratch / "empty.c").write_text("".join(f"void* {name}() {{ return 0; }}\n" for name in names))
    for library in needed:
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library}"]
        subprocess.run(["gcc", *flags, scratch / "empty.c", "-o", scratch / library], check=True)
        ctypes.CDLL(str(scratch / library), ctypes.RTLD_GLOBAL)
    sys.path.insert(0, str(bindings))
    return importlib.import_module("tensorrt_bindings")


def fits(module, kind, attribute, types):
    member = getattr(getattr(module, kind, None), attribute, None)
    if member is None or types is None:
        return member is not None
    for signature in re.findall(rf"{attribute}\(self: [\w.]+(.*)\) ->", member.__doc__):
        signature = signature.replace("nvinfer1::", "")
        parameters = re.split(r", (?=\w+: )", signature)[1:]
        wanted = [ACCEPTED_AS.get(name, name).lower() for name in types]
        given, left = parameters[: len(types)], parameters[len(types) :]
        matches = len(given) == len(types) and all(
            a in b.split(":")[1].lower() for a, b in zip(wanted, given, strict=True)
        )
        if matches and all(" = " in parameter for parameter in left):
            return True
    return False


if __name__ == "__main__":
    calls, *folders = sys.argv[1:]
    api = import_without_libraries(*map(Path, folders)) if folders else importlib.import_module("tensorrt_rtx")
    print(json.dumps([call for call in json.loads(calls) if not fits(api, *call)]))
