"""Plain HTTP requests to a test's own server on loopback."""

import http.client
import json
import re
import time
from contextlib import closing

KEY = "secret"
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"


def send(port, path, body=None, headers=HEADERS, address="127.0.0.1", method=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600, source_address=(address, 0))
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, content, headers)
    return connection


def fetch(*arguments):
    with closing(send(*arguments)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(port, name):
    found = re.search(rf"^edgekit_{re.escape(name)} (\S+)$", fetch(port, "/metrics")[1], re.MULTILINE)
    return float(found[1]) if found else 0


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
