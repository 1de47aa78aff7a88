"""Mixed requests against a server on loopback. It fails on a wrong answer or status, or if its memory grows."""

import argparse
import http.client
import json
import random
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import edgekit
from edgekit.bench import BUILT_IN

CLIENTS, PARTS, MOST_GROWTH = 6, 10, 10e6
SYSTEMS = [f"You are assistant number {number}. Answer briefly, and in plain words. " * 10 for number in range(6)]
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
MALFORMED = [
    (b'{"messages": [', 400),
    (b"[" * 5000, 400),
    (json.dumps({"messages": [{"role": "user", "content": "word " * 5000}]}).encode(), 400),
    (json.dumps({"messages": [{"role": "user", "content": "Hi"}], "regex": "("}).encode(), 400),
    (b" " * 120_000, 413),
]


def make_cases(model: edgekit.Model) -> list[tuple[dict[str, Any], str]]:
    """Bodies, with the answers that they get alone, cold and without drafts."""
    cases = []
    for index in range(48):
        question = BUILT_IN[index % len(BUILT_IN)].text[:80]
        messages = [{"role": "system", "content": SYSTEMS[index % len(SYSTEMS)]}, {"role": "user", "content": question}]
        options: dict[str, Any] = {"max_tokens": 4 + index % 9, "temperature": index % 2 * 0.8, "seed": index}
        schema = SCHEMA if index % 5 == 0 else None
        answer = model.generate(messages, json_schema=schema, draft="none", remember=False, **options)
        form = {"type": "json_schema", "json_schema": {"schema": schema}} if schema else None
        cases.append(({"messages": messages, "response_format": form, **options}, answer.text))
    return cases


def ask(port: int, cases: list[tuple[dict[str, Any], str]], number: int) -> str:
    """Returns the kind of request, or "wrong"."""
    draw = random.Random(number)
    (fields, expected), streams, leaves = draw.choice(cases), draw.random() < 0.5, number % 10 == 0
    body, status = json.dumps(fields | {"stream": streams}).encode(), 200
    if leaves:
        body = json.dumps(fields | {"stream": True, "max_tokens": 500}).encode()
    elif number % 20 == 1:
        body, status = draw.choice(MALFORMED)
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            if response.status != status:
                return "wrong"
            if leaves or status != 200:
                return "cancelled" if leaves else "malformed"
            if streams:
                chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
                text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
            else:
                text = json.load(response)["choices"][0]["message"]["content"]
    return "right" if text == expected else "wrong"


def resident_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--requests", type=int, default=2000)
    arguments = parser.parse_args()
    with edgekit.load(arguments.bundle) as model:
        cases = make_cases(model)
    command = [sys.executable, "-m", "edgekit", "serve", arguments.bundle, "--port=0", "--prefix-cache=30MB"]
    outcomes, memory = Counter[str](), []
    with (
        subprocess.Popen([*command, "--max-request-size=100KB"], stderr=subprocess.PIPE, text=True) as server,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        assert server.stderr
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"127.0.0.1:(\d+)", line)))
            for part in range(PARTS):
                numbers = range(arguments.requests * part // PARTS, arguments.requests * (part + 1) // PARTS)
                outcomes.update(clients.map(lambda number: ask(port, cases, number), numbers))
                memory.append(resident_bytes(server.pid))
        finally:
            server.terminate()
        complaints = server.stderr.read()
    print(dict(outcomes), "\nMB after each tenth:", *(f"{size / 1e6:.0f}" for size in memory), "\n" + complaints)
    if outcomes["wrong"] or complaints or min(memory[-3:]) - max(memory[:3]) > MOST_GROWTH:
        raise SystemExit("The soak has failed.")


if __name__ == "__main__":
    main()
