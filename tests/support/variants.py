"""The variants that the tests of compression share, and how they are judged."""

from pathlib import Path

import edgekit
from edgekit.evaluation.passages import built_in_text
from edgekit.exporters.calibration import imatrix
from edgekit.runtimes.validation.reference_logits import kl_divergence
from support.checkpoints import byte_tokenizer, random_tokens, reference_logits

TEXT = Path(imatrix.__file__).with_name("sample.txt")
UNSEEN = byte_tokenizer().encode(built_in_text()[0]).ids[:400]
NOISE = random_tokens(400)
"""More like what a random model writes."""
QUICK = {"calibration_tokens": 1400, "warm_seconds": 0, "progress": False}
IDLE_LAYER, IDLE_CHANNELS = 2, slice(64, 192)
VARIANTS = {
    "int4": {},
    "int4-32": {"group_size": 32},
    "sized": {"max_size": "700KB"},
    "depth": {"prune": "depth:0.25"},
    "width": {"prune": "width:0.4"},
    "width-fp32": {"prune": "width:0.4", "quant": "fp32"},
    "sparse": {"prune": "2:4"},
    "sparse-int8": {"prune": "2:4", "quant": "int8"},
    "all": {"prune": ["depth:0.25", "width:0.3", "2:4"], "max_size": "500KB"},
}


def divergence(original, folder, tokens=UNSEEN):
    with edgekit.load(folder, backend="cpu") as model:
        return kl_divergence(reference_logits(original, tokens), model.logits(tokens)).mean()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir() if path.is_file())


def is_sparse(matrix):
    return ((matrix.reshape(-1, 4) != 0).sum(axis=1) <= 2).all()
