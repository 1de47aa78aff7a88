"""Models that have no chat template."""

import json

from typer.testing import CliRunner

import edgekit
from edgekit.cli import app
from support.checkpoints import edit_json, save_checkpoint


def test_eval_continues_its_prompts(tmp_path):
    edit_json((source := save_checkpoint(tmp_path / "in", "llama")) / "tokenizer_config.json", ["chat_template"])
    bundle = edgekit.export(source, tmp_path / "out", warm_seconds=0)
    (prompts := tmp_path / "prompts.txt").write_text("Hello")
    words = ["eval", bundle, "--source", source, "--prompts", prompts, "--runs=1", "--tokens=64", "--json"]
    result = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert json.loads(result.stdout)["scored_tokens"] == 64
