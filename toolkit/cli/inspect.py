import json
import math
import textwrap
from collections import Counter
from typing import Annotated, Any

from typer import Argument, Option

from edgekit.cli import options
from edgekit.errors import BundleError
from edgekit.hub.updates import downloaded
from edgekit.model_cache import cached_bundle_path
from edgekit.runtimes.bundle import Bundle, is_bundle
from edgekit.runtimes.bundle.manifest import CHAT_TEMPLATE, CORPUS, NGRAM_TABLE, RECYCLING_TABLE, TENSORRT
from edgekit.runtimes.ir.cache_kinds import LOG_ROWS
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import Graph
from edgekit.runtimes.option_checks import format_size, user_path


def inspect(
    bundle: Annotated[str, Argument(metavar="BUNDLE", help="A bundle, or a model that `run` has cached.")],
    verify: Annotated[bool, Option("--verify", help="Hash large files even if they passed before.")] = False,
    as_json: options.Json = False,
) -> None:
    """Describe a bundle, and check its files."""
    if not is_bundle(folder := user_path(bundle)) and not is_bundle(
        folder := downloaded(bundle) or cached_bundle_path(bundle)
    ):
        raise BundleError(f"{bundle} is not a bundle. `edgekit export` makes one.")
    opened = Bundle(folder, rehash=verify)
    opened.check_files([name for name in opened.manifest.files if "/" in name], verify)
    facts = _describe(opened)
    if as_json:
        print(json.dumps(facts))
        return
    kept = facts["options"].get("target_vocab")
    trimmed = f", of which it can write only {kept}" if kept else ""
    if opened.target.shortlists:
        trimmed += ", its prompt's and its grammar's"
    tensorrt, drafts = facts["options"].get(TENSORRT), facts["drafts"]
    mapped = facts["mapped_bytes"]
    lines = {
        "folder": facts["folder"],
        **{name: value for name, value in facts["source"].items() if value is not None},
        "parameters": "not counted" if opened.is_wrapped else f"{facts['parameters']:,}",
        "vocabulary": f"{facts['vocabulary']}{trimmed}",
        "made for": f"{facts['device'] or 'any device'}, with a context of {facts['context']}",
        "longest context": facts["max_context"],
        "weights": "; ".join(f"{format_size(size)} in {name}" for name, size in facts["weight_bytes"].items()),
        **({"mapped": f"{format_size(mapped)} of them stay in the file, and are read a row a token"} if mapped else {}),
        **_compression_lines(facts["options"]),
        "cache": _cache_line(facts),
        "pictures": _pictures_line(facts["pictures"]),
        "stop tokens": facts["stop_tokens"],
        "generation": _generation_line(facts["generation"]),
        "chat template": "yes" if facts["chat_template"] else "no",
        "warm draft table": f"{facts['warm_tokens']} tokens, and {facts['warm_ngrams']} pairs and triples",
        "draft corpus": f"{facts['corpus_suffixes']} suffixes",
        **{f"draft {name}": ", ".join(f"{key} {value}" for key, value in drafts[name].items()) for name in drafts},
        "tensorrt": "no files" if not tensorrt else "graphs and engines" if tensorrt.get("engines") else "graphs",
        "files": "match the hashes in edgekit.json",
    }
    for name, value in lines.items():
        print(f"{name:<17} {value}")


def _pictures_line(facts: dict[str, Any] | None) -> str:
    return "up to {most_tokens} tokens each, by an encoder in {quant}".format(**facts) if facts else "no"


def _picture_facts(bundle: Bundle) -> dict[str, Any] | None:
    if not (spec := bundle.manifest.vision):
        return None
    most = int(max(min(bundle.image_tokens, spec.most_tokens), spec.most_patches(1) // spec.merge**2))
    return {"most_tokens": most, "quant": bundle.manifest.options.get("vision_quant")}


def _cache_line(facts: dict[str, Any]) -> str:
    line = f"{format_size(facts['cache_bytes_per_token'])} a token"
    parts = facts["fixed_cache_bytes"].items()
    fixed = ", ".join(f"{format_size(size)} of {part.replace('_', ' ')}" for part, size in parts)
    return f"{line}, and at any length at most {fixed}" if fixed else line


def _cache_sizes(graph: Graph, context: int) -> dict[str, Any]:
    """What grows with a text, and what does not. A ring that is as long as the context never stops growing."""
    rings = [cache for cache in graph.caches if 0 < cache.ring_slots < context]
    fixed = {
        "sliding_windows": sum(cache.bytes_at(context) for cache in rings),
        "recurrent_states": graph.state_bytes + LOG_ROWS * graph.record_bytes,
        "checkpoints": math.prod(graph.checkpoints(context)),
    }
    return {
        "cache_bytes_per_token": sum(cache.bytes_at(1) for cache in graph.caches if cache not in rings),
        "fixed_cache_bytes": {part: size for part, size in fixed.items() if size},
    }


def _compression_lines(options: dict[str, Any]) -> dict[str, str]:
    lines = {}
    if method := options.get("imported"):
        lines["imported from"] = method
    if calibration := options.get("calibration"):
        origin = "a file" if calibration["text"] == "file" else "its own text"
        lines["calibration"] = f"{calibration['tokens']} tokens of {origin}"
    if prune := options.get("prune"):
        lines["pruning"] = ", ".join(prune)
    if recovery := options.get("recovery"):
        steps, (before, after) = recovery["steps"], recovery["held_out_kl"]
        lines["recovery"] = f"{steps} steps took the held-out KL divergence from {before:.3f} to {after:.3f}"
    return lines


def _generation_line(settings: dict[str, Any]) -> str:
    parts = [] if settings.get("temperature") else ["greedy"]
    return ", ".join(parts + [f"{name} {textwrap.shorten(str(value), 60)}" for name, value in settings.items()])


def _describe(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest
    weight_bytes = Counter({"a wrapped ONNX model": bundle.weight_bytes} if bundle.is_wrapped else {})
    for weight in bundle.weights.values():
        weight_bytes[str(WeightFormat.of(weight))] += weight.nbytes
    return {
        "folder": str(bundle.folder),
        "source": manifest.source,
        "options": manifest.options,
        "parameters": sum(math.prod(weight.shape) for weight in bundle.weights.values()),
        "vocabulary": bundle.target.vocabulary,
        "device": manifest.options.get("device"),
        "context": manifest.default_context,
        "max_context": manifest.max_context,
        "weight_bytes": dict(weight_bytes.most_common()),
        "mapped_bytes": bundle.weight_bytes - bundle.resident_bytes,
        **_cache_sizes(bundle.target, manifest.max_context),
        "pictures": _picture_facts(bundle),
        "stop_tokens": manifest.stop_tokens,
        "generation": manifest.generation,
        "chat_template": CHAT_TEMPLATE in manifest.files,
        "warm_tokens": len(bundle.read_arrays(RECYCLING_TABLE).get("tokens", ())),
        "warm_ngrams": len(bundle.read_arrays(NGRAM_TABLE).get("ngrams", ())),
        "corpus_suffixes": len(bundle.read_arrays(CORPUS).get("suffixes", ())),
        "drafts": {
            name: {"method": spec.method, "vocabulary": bundle.graphs[spec.levels[0]].vocabulary, **spec.facts}
            for name, spec in bundle.drafts.items()
        },
    }
