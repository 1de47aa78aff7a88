"""Which web pages may reach the server: Host and Origin checks against DNS rebinding, and CORS origins."""

import ipaddress
import re
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.requests import Request

from edgekit.errors import InputError
from edgekit.server.refusal import Refusal

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_REMEDIES = {"Host": "`--allow-host NAME`", "Origin": "`--allow-host NAME` or `--cors ORIGIN`"}


def host_name(text: str) -> str:
    """The host name in an Origin or Host header, without the port. Empty if there is none."""
    try:
        return (urlsplit(text if "://" in text else f"//{text}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def cors_origin(text: str) -> str:
    """A `--cors` value as a browser would write it in Origin, since the two are compared exactly."""
    if text == "*":
        return text
    if not (found := re.fullmatch(r"(([a-z][a-z0-9+.-]*)://[^/?#@*,\s]+)/?", text.lower())):
        raise InputError(f"--cors takes * or one origin, such as https://chat.example.com, not {text!r}.")
    return found[1].removesuffix(_DEFAULT_PORTS.get(found[2], ""))


def check_host_and_origin(request: Request, allowed: Collection[str], cors: Collection[str]) -> None:
    own_address, _ = request.scope["server"]
    for header, flags in _REMEDIES.items():
        for value in request.headers.getlist(header):
            if header == "Origin" and ("*" in cors or value in cors):
                continue
            if (name := host_name(value)) != own_address and name not in allowed and not _is_loopback(name):
                remedy = f"If that is the name of your proxy or page, start the server with {flags}."
                raise Refusal(403, f"The {header} {value!r} is not this server's. {remedy}", code="foreign_host")


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
