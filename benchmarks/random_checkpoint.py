"""Writes a checkpoint of a real model's shape with random weights, and the same as a GGUF file, to time both."""

import argparse
import importlib
import math
import sys
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from shapes import CONFIGS
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_DISTINCT_VALUES = (1 << 22) + 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=CONFIGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source tree")
    arguments = parser.parse_args()
    write_checkpoint(CONFIGS[arguments.shape], arguments.folder)
    write_gguf(arguments.folder, arguments.llama_cpp)


def write_checkpoint(settings: dict[str, Any], folder: Path) -> None:
    config = transformers.AutoConfig.for_model(**settings, eos_token_id=None)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    noise = torch.randn(_DISTINCT_VALUES, generator=torch.Generator().manual_seed(0))
    tensors = {}
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:  # Qwen3.5's norms count from 1, and Gemma 4's attention has no other scale
            tensors[name] = torch.full(tensor.shape, -3.0 if name.endswith("A_log") else 0.25, dtype=torch.bfloat16)
        elif name != "lm_head.weight":
            values = (noise.roll(len(tensors)) / math.sqrt(tensor.shape[-1])).bfloat16()
            tensors[name] = values.repeat(tensor.numel() // len(noise) + 1)[: tensor.numel()].view(tensor.shape).clone()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    alphabet += [f"<unused{token}>" for token in range(len(alphabet), config.vocab_size)]  # llama.cpp cuts the head
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}", encoding="utf-8")


def write_gguf(folder: Path, llama_cpp: Path) -> None:
    """Runs llama.cpp's converter without a tokenizer, since it takes only those that it knows."""
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    config = transformers.AutoConfig.from_pretrained(folder)

    def set_vocab(converter: Any) -> None:
        converter._set_vocab_none()
        converter.gguf_writer.add_vocab_size(config.vocab_size)

    importlib.import_module("conversion").get_model_class(config.architectures[0]).set_vocab = set_vocab
    sys.argv[1:] = [str(folder), "--outtype", "bf16", "--outfile", str(folder / "bf16.gguf")]
    sys.argv += ["--no-mtp"] if config.model_type == "qwen3_5_text" else []
    importlib.import_module("convert_hf_to_gguf").main()


if __name__ == "__main__":
    main()
