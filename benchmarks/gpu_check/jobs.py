"""The checks that run on the GPU. Each has a process of its own, so a fault in one spares the others."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from shapes import SHAPES

from edgekit.doctor.machine import describe_machine
from edgekit.doctor.tiny_model import export_tiny_model
from edgekit.errors import EdgekitError, ResourceError
from edgekit.model import Model
from edgekit.planning.random_bundle import RandomBundle, llama_shape
from edgekit.runtimes.backends.contract import BackendOptions, NoDeviceError, SetupError
from edgekit.runtimes.backends.cuda import CudaBackend
from edgekit.runtimes.backends.cuda.arguments import CACHE_BLOCK, STRIP, KeepArguments
from edgekit.runtimes.backends.cuda.autotune import FUSED_NORMS
from edgekit.runtimes.backends.cuda.compiler import Compiler
from edgekit.runtimes.backends.cuda.device import Device, Launch
from edgekit.runtimes.backends.cuda.driver import Driver
from edgekit.runtimes.backends.cuda.gpu import find_gpu
from edgekit.runtimes.backends.cuda.kernels import MEMORY, Kernels
from edgekit.runtimes.backends.cuda.reservation import NoOffloadError
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.decoding.planner import FixedPlanner
from edgekit.runtimes.ir.elements import INT8
from edgekit.runtimes.options import BackendName
from edgekit.runtimes.sampling.params import GREEDY
from edgekit.runtimes.session import Session
from edgekit.runtimes.validation.batch_invariance import check_batch_invariance
from edgekit.runtimes.validation.reference_logits import MAX_DIVERGENCE, kl_divergence
from gpu_check import NOT_RUN_STATUS, ROOT, kit
from gpu_check.formats import FAMILIES, in_format
from gpu_check.picture import divergence, export_random_model, time_first_tokens

_PROMPT = "Write a Python function that checks whether a number is prime, and explain how it works."
_ON_TWIN = "TWIN_FOLDER" in os.environ
_NEW_TOKENS = 16 if _ON_TWIN else 128
_SANITISED_FORMATS = ["Q5_K"] if _ON_TWIN else ["int3", "zero-points", "fp8", "nvfp4", "Q5_K", "Q6_K"]
_TREE_SIZE, _MOST_PICTURE_DIVERGENCE = 16, 0.01


def require(holds: object, fault: str) -> None:
    if not holds:
        sys.exit(fault)


def kernel(scratch: Path) -> None:
    """Moves one slot of a cache."""
    print(json.dumps(describe_machine()))
    gpu = find_gpu(driver := Driver(), 0)
    compiler = Compiler(gpu.architecture, driver.commands.nvrtc, gpu.shares_memory)
    print(f"{gpu.description}, {gpu.architecture}, {compiler.name}, dependent launch: {gpu.overlaps_kernels}")
    cache = np.arange(CACHE_BLOCK * STRIP, dtype=np.uint16).reshape(CACHE_BLOCK, STRIP)
    with closing(Device(driver, gpu)) as device, device:
        device.upload(address := device.allocate(cache.nbytes), cache)
        move = KeepArguments(address, bits=16, all_strips=1, first_slot=2, count=1, slots=(5,))
        device.launch_alone(Launch(Kernels(device, compiler).get(MEMORY, "keep"), (1, 1, 1), 128, move), "keep")
        cache[2] = cache[5]
        require(np.array_equal(device.download(address, np.empty_like(cache)), cache), "The kernel gave wrong values.")


def tiny_model(scratch: Path, mode: str) -> None:
    os.environ |= {"EDGEKIT_CUDA_DEBUG": str(int(mode == "debug"))}
    compare_texts(
        Session(export_tiny_model(scratch), backend="cuda", redo_profile=True), "one two one two one", 16, raw=True
    )


def packed_model(scratch: Path) -> None:
    kit.join(scratch)
    session, expected = (
        Session(scratch / kit.BUNDLE, backend="cuda", redo_profile=True),
        np.load(scratch / kit.EXPECTED),
    )
    print(f"{session.bundle.manifest.source.get('name')}, with {', '.join(session.bundle.drafts)}")
    logits = session.logits(expected["tokens"].tolist())
    divergences = kl_divergence(expected["logits"], logits)
    same = np.count_nonzero(logits.argmax(axis=1) == expected["logits"].argmax(axis=1))
    print(f"KL divergence from cpu: median {np.median(divergences):.4f}, most {divergences.max():.4f}", end="; ")
    print(f"the same best token in {same} of {len(logits)} rows")
    require(np.median(divergences) <= MAX_DIVERGENCE, f"The median is above {MAX_DIVERGENCE}.")
    compare_texts(session, _PROMPT, _NEW_TOKENS)


def picture(scratch: Path) -> None:
    checkpoint, bundle = export_random_model(scratch, is_tiny=_ON_TWIN)
    session = Session(bundle, backend="cuda")
    print(f"KL divergence from NumPy in fp32: at most {(most := divergence(checkpoint, session)):.4f}")
    require(most <= _MOST_PICTURE_DIVERGENCE, f"That is above {_MOST_PICTURE_DIVERGENCE}.")
    with Model(session) as model:
        time_first_tokens(model, 1 if _ON_TWIN else 3)


def compare_texts(session: Session, prompt: str, count: int, raw: bool = False) -> None:
    """The planner may find that drafts do not pay, so the last runs fill their trees whatever that costs."""
    model = Model(session)

    def write(label: str, draft: str, temperature: float) -> list[int]:
        sampling: dict[str, Any] = GREEDY | {"temperature": temperature, "seed": 1}
        result = model.generate(prompt, draft=draft, max_tokens=count, raw=raw, remember=False, **sampling)
        stats = result.stats
        print(f"{label}: {stats.tokens_per_second:.1f} tokens/s, {stats.tokens_per_round:.2f} a round", end=", ")
        print(f"{stats.drafted_tokens} drafted. {result.text[:60]!a}")
        require(stats.drafted_tokens or not label.startswith("full"), "Nothing was drafted.")
        return result.token_ids

    with model:
        greedy, sampled = write("plain", "none", 0), write("plain, sampled", "none", 0.8)
        require(write("as planned", "auto", 0) == greedy, "Drafts changed the text.")
        session.use_planner(FixedPlanner(_TREE_SIZE))
        require(write("full trees", "auto", 0) == greedy, "Drafts changed the text.")
        require(write("full trees, sampled", "auto", 0.8) == sampled, "Drafts changed the sampled text.")


def every_kernel(scratch: Path) -> None:
    """For a sanitiser: each kernel alone and then in graphs, with each kind of head, cache, layer and weights."""
    released = ROOT / "tests" / "fixtures" / "format-1"
    wide = [replace(llama_shape(1, 128, 128, 2, 1, 5000), head_size=size) for size in (128, 256)]
    bundles = [Bundle(released), Bundle(released, kv="int4", kv_budget=256), RandomBundle(wide[0], 64, None)]
    others = (SHAPES[name] for name in ("tiny-Qwen3.5", "tiny-Gemma-4", "tiny-mixture"))
    bundles += [RandomBundle(shape, 64, INT8) for shape in (wide[1], *others)]
    bundles += [in_format(llama_shape(1, 256, 256, 4, 2, 500), FAMILIES[name]) for name in _SANITISED_FORMATS]
    bundles += [Bundle(export_random_model(scratch, is_tiny=True)[1])]
    for bundle in bundles:
        with closing(CudaBackend(bundle, BackendOptions(384 if bundle.kv_budget else 256, 1))) as backend:
            backend.use_tuning({FUSED_NORMS: "2"})
            backend.check_kernels()
            check_batch_invariance(backend, list(range(100)))


def library(scratch: Path, name: BackendName) -> None:
    with closing(Session(export_tiny_model(scratch), backend=name, redo_profile=True).backend) as backend:
        print(f"{backend.kernels} on {backend.device_name}")


def run(job: Callable[[], None]) -> None:
    """Ends with the status for "not run" if the machine lacks what the job needs."""
    try:
        job()
    except (NoDeviceError, NoOffloadError, SetupError, ResourceError, kit.MissingError) as error:
        print(error)
        sys.exit(NOT_RUN_STATUS)
    except EdgekitError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    jobs: list[Callable[..., None]] = [kernel, tiny_model, packed_model, picture, every_kernel, library]
    chosen = next(job for job in jobs if job.__name__ == sys.argv[1].replace("-", "_"))
    with tempfile.TemporaryDirectory() as folder:
        run(lambda: chosen(Path(folder), *sys.argv[2:]))
