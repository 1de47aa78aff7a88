import json
import os
import pty
import signal
import subprocess
import sys
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
from typer.testing import CliRunner

import edgekit
from edgekit.bench import BUILT_IN, others_among, run_pairs, summarise
from edgekit.cli import app
from edgekit.cli import run as run_command
from edgekit.prompt_files import Question
from edgekit.runtimes import session
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.decoding.planner import FixedPlanner
from support.checkpoints import save_checkpoint
from support.scriptable import THINKS, export_scriptable

COMMAND = [sys.executable, "-m", "edgekit"]


def run(*arguments, stdin=b"", status=0):
    finished = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, check=False)
    assert finished.returncode == status, finished.stderr.decode()
    return finished.stdout.decode(), finished.stderr.decode()


def test_serving_nothing_is_a_malformed_command_line():
    assert "Name a model" in run("serve", status=2)[1]


def test_version():
    assert run("--version")[0] == f"edgekit {metadata.version('edgekit-llm')}\n"


def test_export_inspect_and_run(checkpoints, tmp_path):
    output, progress = run("export", checkpoints("llama3"), "-o", tmp_path / "out", "--quant", "int8")
    assert (output, "Writing weights" in progress) == ("", True)
    assert "int8, groups of 64" in run("inspect", tmp_path / "out", "--verify")[0]
    assert json.loads(run("inspect", tmp_path / "out", "--json")[0])["warm_tokens"] == 263

    options = {"max_tokens": 30, "temperature": 0.9, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "seed": 3, "system": "S"}
    options |= {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.2, "stop": "never"}
    with edgekit.load(tmp_path / "out") as model:
        expected = model.generate("Héllo", template_args={"enable_thinking": False}, **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = ["run", tmp_path / "out", *flags, "--template-arg", "enable_thinking=False"]
    output, figures = run(*command, "Héllo")
    assert output == expected.text + "\n"
    assert "tokens/s" in figures

    (tmp_path / "prompt").write_text("Héllo\r\n", encoding="utf-16")
    for more, stdin in (([], "Héllo\n".encode()), (["--prompt-file", tmp_path / "prompt"], b"")):
        result = json.loads(run(*command, *more, "--json", stdin=stdin)[0])
        assert (result["text"], result["token_ids"]) == (expected.text, expected.token_ids)
        assert result["finish_reason"] == "length"
        assert result["stats"]["tokens_per_second"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "BUNDLE", "x" * 600], "no room in the context of 512"),
        (["run", "BUNDLE"], "prompt is empty"),
        (["run", "BUNDLE", "--prompt-file", "missing"], "Cannot read missing"),
        (["run", "missing", "Hi"], "neither a folder nor"),
        (["export", "BUNDLE", "-o", "unused"], "already a bundle"),
        (["run", "a prompt in its place " * 20], "File name too long"),
        (["run", "~nobody-here/model", "Hi"], "neither a folder nor"),
        (["inspect", "missing"], "not a bundle"),
    ],
)
def test_a_failure_is_one_line(bundles, arguments, message):
    edgekit.load(bundles("llama")).close()
    output, errors = run(*(bundles("llama") if word == "BUNDLE" else word for word in arguments), status=1)
    assert (output, errors.count("\n")) == ("", 1)
    assert message in errors


@pytest.mark.parametrize("arguments", [["inspect"], ["run", "Hi", "--max-tokens=9"]])
def test_a_full_disk_under_standard_output(bundles, arguments):
    edgekit.load(bundles("llama3")).close()
    with Path("/dev/full").open("w") as full:
        command = [*COMMAND, arguments[0], bundles("llama3"), *arguments[1:]]
        finished = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=full, stderr=subprocess.PIPE, text=True, check=False
        )
    assert (finished.returncode, finished.stderr) == (1, "error: Standard output: No space left on device.\n")


def test_bench(bundles, tmp_path):
    lines = [{"category": name, "turns": [name * 9, "unused"]} for name in ("qa", "qa", "qa", "writing", "coding")]
    (tmp_path / "prompts").write_text("\n".join(map(json.dumps, lines)))
    command = ["bench", bundles("llama"), "--runs", 2, "--max-tokens", 20]
    report = json.loads(run(*command, "--prompts", tmp_path / "prompts", "--per-category", 2, "--json")[0])
    assert {name: row["prompts"] for name, row in report["categories"].items()} == {"qa": 2, "conversation": 2}
    overall = report["overall"]
    assert overall["identical"]
    assert overall["plain"]["tokens_per_round"] == 1 <= overall["speculative"]["tokens_per_round"]
    assert overall["learnt"]["tokens_per_round"] >= 1 and len(overall["learnt"]["speed_up_range"]) == 2
    assert report["categories"]["qa"]["peak_memory_bytes"] > 10**7
    assert run(*command, "--raw")[0].count("rewriting") == 2


def test_bench_s_drafters_learn_from_other_prompts_and_never_from_the_same(model, monkeypatch):
    generate, served = model.generate, {}

    def noting(prompt, **options):
        if options["remember"]:
            served.setdefault(options["cache_salt"], []).append(prompt)
        return generate(prompt, **options)

    monkeypatch.setattr(model, "generate", noting)
    a, b, c, d, e = (Question(text) for text in "abcde")
    earlier = others_among([a, b, c, a, d, e], [a, a], 2)
    pairs = run_pairs(model, [a, a], 2, lambda _: None, None, earlier, max_tokens=9)
    assert list(served.values()) == [["b", "d", "a"]] * 2
    assert summarise(pairs)["identical"] and all(pair.learnt.token_ids == pair.plain.token_ids for pair in pairs)


def test_bench_notices_texts_that_differ(model, monkeypatch):
    generate = model.generate
    monkeypatch.setattr(model, "generate", lambda text, **options: generate(text + options.get("draft", ""), **options))
    assert not summarise(run_pairs(model, BUILT_IN[:1], 1, lambda _: None, max_tokens=9))["identical"]


def test_profile_shows_and_redoes(bundles, empty_cache):
    assert "No model has been measured" in run("profile", "--saved")[0]
    first, again, redone = (run("profile", bundles("llama"), "--json", *more)[0] for more in ([], [], ["--redo"]))
    assert first == again != redone
    bars = [line.split()[-1] for line in run("profile", "--saved")[0].splitlines() if "█" in line]
    seconds = json.loads(redone)["profiles"][0]["seconds"]
    assert [len(bar) for bar in bars] == [round(40 * each / max(seconds)) for each in seconds]


def test_drafts_are_coloured_by_their_supplier_and_the_text_stays(bundles, monkeypatch):
    monkeypatch.setattr(session, "Planner", lambda profile: FixedPlanner(8))
    command = ["run", str(bundles("llama3")), "abcabcabc", "--raw", "--max-tokens=300"]
    plain = CliRunner().invoke(app, command).stdout
    for name, colour, other in (("suffix", "\x1b[32m", "\x1b[36m"), ("recycling", "\x1b[36m", "\x1b[32m")):
        shown = CliRunner().invoke(app, [*command, "--show-drafts", "--draft", name])
        assert colour in shown.stdout and other not in shown.stdout and colour + name in shown.stderr
        assert shown.stdout.replace(colour, "").replace("\x1b[0m", "") == plain
    assert "Give one of them" in run(*command, "--show-drafts", "--json", status=1)[1]


def test_a_chat_on_a_terminal_keeps_its_turns(bundles, model):
    options, messages = {"max_tokens": 8}, []
    for line in ("one", "two"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": model.generate(messages, **options).text})
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"one\n\ntwo\n/clear\none\n\x04")
    command = [*COMMAND, "run", bundles("llama3"), "--max-tokens=8"]
    output = subprocess.run(command, stdin=terminal, capture_output=True, check=True, timeout=600).stdout.decode()
    first, second = messages[1]["content"], messages[3]["content"]
    assert output == f"> {first}\n> > {second}\n> > {first}\n> "


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_a_long_answer_without_a_traceback(tmp_path, number):
    checkpoint = save_checkpoint(tmp_path, "llama3", max_position_embeddings=200_000)
    command = [*COMMAND, "run", checkpoint, "Hi", "--context=200000", "--temperature=1"]
    heed = partial(signal.signal, number, signal.SIG_DFL)  # nohup and background jobs hand down ignored signals
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=heed
    ) as process:
        process.stdout.read(1)
        process.send_signal(number)
        try:
            _, errors = process.communicate(timeout=600)
        finally:
            process.kill()
    assert process.returncode == 128 + number
    assert b"Traceback" not in errors


def test_piped_text_comes_before_the_prompt(bundles, model, tmp_path):
    def answer(*arguments, **streams):
        command = [*COMMAND, "run", bundles("llama3"), "--max-tokens=5", "--json", *arguments]
        return json.loads(subprocess.check_output(command, **streams))["token_ids"]

    both, alone = (model.generate(text, max_tokens=5).token_ids for text in ("My notes\n\nSum up", "Sum up"))
    (prompt := tmp_path / "prompt").write_text("Sum up\n")
    assert answer("Sum up", input=b"My notes\r\n") == answer("--prompt-file", prompt, input=b"My notes") == both
    with prompt.open() as file, Path(os.devnull).open("w") as as_nohup_leaves_it:
        assert answer("--prompt-file=/dev/stdin", stdin=file) == answer("Sum up", stdin=as_nohup_leaves_it) == alone


def test_a_pipe_that_stays_silent_gets_a_reminder_and_is_still_read(bundles, model):
    command = [*COMMAND, "run", bundles("llama3"), "Sum up", "--max-tokens=5", "--json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"Waiting for piped text" in process.stderr.readline()
        answer = json.loads(process.communicate(b"Late notes")[0])
    assert answer["token_ids"] == model.generate("Late notes\n\nSum up", max_tokens=5).token_ids


def test_a_terminal_in_ascii_gets_escapes_and_its_stray_keys_a_message(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    folder = bundle.rename(tmp_path / "modèle")
    assert "mod\\xe8le" in run("inspect", folder)[0]
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"caf\xe9\nHi\n\x04")
    chat = subprocess.run([*COMMAND, "run", folder, "--regex=é"], stdin=terminal, capture_output=True, timeout=600)
    assert (chat.returncode, chat.stdout) == (0, b"> > \\xe9\n> ") and b"not valid Unicode" in chat.stderr


@pytest.mark.parametrize(
    ("family", "fixed"),
    [
        ("llama", []),
        ("gemma4", ["sliding_windows", "checkpoints"]),
        ("lfm3", ["sliding_windows", "recurrent_states", "checkpoints"]),
    ],
)
def test_inspect_tells_what_grows_what_is_fixed_and_what_is_mapped(tmp_path, family, fixed):
    source = save_checkpoint(tmp_path / "in", family, max_position_embeddings=2000)
    bundle = Bundle(edgekit.export(source, tmp_path / "out", warm_seconds=0))
    facts, text = json.loads(run("inspect", bundle.folder, "--json")[0]), run("inspect", bundle.folder)[0]
    assert list(facts["fixed_cache_bytes"]) == fixed and all(part.replace("_", " ") in text for part in fixed)
    assert 2000 * facts["cache_bytes_per_token"] + sum(facts["fixed_cache_bytes"].values()) == bundle.cache_bytes(2000)
    assert (facts["mapped_bytes"] > 0) == ("stay in the file" in text) == (family == "gemma4")


def test_a_chat_has_help_and_dims_reasoning_on_a_terminal(tmp_path, monkeypatch, capsys):
    lines = iter(["/help", "Hello", None])
    monkeypatch.setattr(run_command, "_ask", lambda: next(lines))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    with edgekit.load(export_scriptable(tmp_path), backend="cpu") as model:
        run_command._chat(model, {"images": None, **THINKS}, None)
    output = capsys.readouterr()
    assert "/clear  " in output.err and "/image" not in output.err
    assert "\x1b[2mHmm\x1b[0m" in output.out and output.out.endswith("\x1b[0mDone\n")


def test_inspect_shows_what_a_bundle_was_made_for(checkpoints, bundles, tmp_path):
    made = edgekit.export(checkpoints("llama3"), tmp_path / "out", device="orin-nano-8gb", context=256, warm_seconds=0)
    assert b"orin-nano-8gb, with a context of 256" in subprocess.check_output([*COMMAND, "inspect", made])
    facts = json.loads(subprocess.check_output([*COMMAND, "inspect", bundles("llama3"), "--json"]))
    assert (facts["device"], facts["context"]) == (None, facts["max_context"])
