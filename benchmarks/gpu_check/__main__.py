"""Checks and times edgekit on this machine's GPU, and adds each result to one report as it comes.

The status is 0 if everything passed, 1 if anything failed, and otherwise 2: something could not run.
"""

import argparse
import os
import platform
import sys
from datetime import datetime
from pathlib import Path

from gpu_check import ROOT, kit
from gpu_check.parts import FIRST, PARTS, WITHOUT_OUR_KERNELS, Parts
from gpu_check.processes import Runner
from gpu_check.report import Outcome, Report


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}. Default: all")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.txt")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits, for a slow board")
    parser.add_argument("--twin", action="store_true", help="rehearse on the host twin, with small shapes")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. The parts are {', '.join(PARTS)}")
    if not 0 < arguments.patience <= 1000:
        parser.error("the patience must be above 0, and at most 1000")

    report, work = Report(arguments.report), ROOT / "build" / "gpu-check"
    report.note(f"\n# gpu-check, {datetime.now():%Y-%m-%d %H:%M}, Python {platform.python_version()}")
    if arguments.twin:
        report.note("A rehearsal on the host twin. No GPU takes part, and the times mean nothing.")
    wheels = kit.unpack_wheels(work / "packages")
    report.note(f"Carried packages: {', '.join(wheels) or f'none in {kit.wheel_folder().relative_to(ROOT)}'}")
    if not kit.unpack_cpu_kernels(kit.cpu_kernel_folder(), kit.CPU_PACKAGE):
        report.note("Offloading needs the CPU's kernels. `make gpu-kit` packs them, on a processor like this one.")
    paths = [str(work / "packages"), str(ROOT / "benchmarks"), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    environment = {"EDGEKIT_CACHE": str(work / "cache"), **os.environ, **settings}
    parts = Parts(report, Runner(environment, arguments.patience, arguments.twin))

    works = True
    for name in [name for name in PARTS if name in (arguments.parts or PARTS)]:
        report.note(f"\n## {name}")
        if works or name in WITHOUT_OUR_KERNELS:
            PARTS[name](parts)
            works = works and (name != FIRST or report.last is Outcome.PASSED)
        else:
            report.result(name, Outcome.NOT_RUN, f"The part {FIRST} did not pass.")
    return report.conclude()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted. The report holds the results so far.")
