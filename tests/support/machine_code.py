"""What a cubin's machine code costs, read with NVIDIA's disassembler."""

import importlib.metadata
import re
import subprocess
import tempfile
from typing import NamedTuple


class Cost(NamedTuple):
    registers: int
    loop: int
    """Instructions in the innermost loop that uses the tensor cores."""
    usual_pass: int
    """Of those, the fewest that a pass with all its products can run."""


def cost_of(cubin):
    """For a cubin with one kernel."""
    (registers,) = re.findall(r"REG:(\d+)", dump(cubin, "-res-usage"))
    code = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", dump(cubin, "-sass"), re.MULTILINE)
    jumps = {
        at: int(found[1], 16) // 16 for at, line in enumerate(code) if (found := re.search(r"BRA .*0x(\w+)", line))
    }
    products = [at for at, line in enumerate(code) if "HMMA" in line]
    loops = [(start, end) for end, start in jumps.items() if start <= products[0] and products[-1] <= end]
    start, end = min(loops, key=lambda loop: loop[1] - loop[0])

    best = {start: (0, 0)}  # for each place: minus the most products before it, and the fewest instructions for those
    for at in (at for at in range(start, end + 1) if at in best):
        after = best[at][0] - ("HMMA" in code[at]), best[at][1] + 1
        always_jumps = re.fullmatch(r"BRA 0x\w+", code[at]) and at != end
        for following in [jumps.get(at, 0)] + [at + 1] * (not always_jumps):
            if following > at:
                best[following] = min(best.get(following, after), after)
    return Cost(int(registers), end + 1 - start, best[end + 1][1])


def dump(cubin, what):
    files = importlib.metadata.files("nvidia-cuda-cuobjdump")
    tool = next(file for file in files if file.name == "cuobjdump").locate()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        beside = {"PATH": str(tool.parent)}  # it runs nvdisasm
        return subprocess.run([tool, what, file.name], env=beside, check=True, capture_output=True, text=True).stdout
