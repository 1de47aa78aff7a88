import ipaddress
import logging
import os
import signal
import socket
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from edgekit.cli import options
from edgekit.errors import BackendError, InputError, extra_hint
from edgekit.profiles.host import available_memory
from edgekit.runtimes.decoding.prefix_cache import server_prefix_bytes
from edgekit.runtimes.option_checks import at_revision, check_choice, parse_size
from edgekit.runtimes.options import PREFIXES, GenerationOptions, LoadOptions
from edgekit.server.config import ModelSettings, read_models
from edgekit.server.defaults import DEFAULTS
from edgekit.server.heap import share_one_arena

_Models = partial(Option, rich_help_panel="Several models")
_Log = partial(Option, rich_help_panel="Log")
_Network = partial(Option, rich_help_panel="Network and access")
_Limit = partial(Option, rich_help_panel="Request limits")

log = logging.getLogger("edgekit")


def serve(
    models: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL]...", help="Bundles or their hub ids, or checkpoints to export once."),
    ] = None,
    *,
    config: Annotated[
        Path | None, _Models(metavar="FILE", help="A TOML file of models and their settings. SIGHUP reads it again.")
    ] = None,
    idle_seconds: Annotated[
        float | None, _Models(min=0.001, help="Unload a model that is unused for this long. Default: never.")
    ] = None,
    host: Annotated[str, _Network(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, _Network(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[str | None, _Network(envvar="EDGEKIT_API_KEY", help="Require this bearer token.")] = None,
    allow_host: Annotated[
        list[str] | None, _Network(metavar="NAME", help="Also answer to this Host and Origin, a proxy's. Repeatable.")
    ] = None,
    cors: Annotated[
        list[str] | None,
        _Network(metavar="ORIGIN", help="Let this web page call the server, or * for any. Repeatable."),
    ] = None,
    inline_reasoning: Annotated[
        bool, Option("--inline-reasoning", help="Leave reasoning in the content, for clients that show it from there.")
    ] = False,
    max_queue: Annotated[int, _Limit(min=0, help="Requests that may wait, beyond --max-batch.")] = 32,
    max_request_size: Annotated[
        str | None, _Limit(metavar="SIZE", help="The largest body. Default: 1MB, or 20MB with pictures.")
    ] = None,
    drain_seconds: Annotated[int, _Limit(min=0, help="How long answers may go on after SIGTERM.")] = 60,
    log_format: Annotated[str, _Log(metavar="text|json", help="Of the log, on standard error.")] = "text",
    log_prompts: Annotated[bool, _Log("--log-prompts", help="Add each request's prompt and answer.")] = False,
    no_request_log: Annotated[bool, _Log("--no-request-log", help="Write no line for a request.")] = False,
    defaults: Annotated[GenerationOptions, options.Flags(DEFAULTS)],
    loading: Annotated[LoadOptions, options.Flags()],
    prefix_cache: Annotated[
        str | None,
        Option(metavar="SIZE", help="Default: an eighth of free memory, up to 1GB.", rich_help_panel=PREFIXES),
    ] = None,
    prefix: options.Prefixes = None,
    revision: options.Revision = None,
) -> None:
    """Serve models over HTTP, in the OpenAI protocol. SIGHUP reloads those that have changed."""
    if not models and not config:
        raise BadParameter("Name a model, or a file of them with --config.")
    try:
        from edgekit.server.app import Server, Settings
        from edgekit.server.hosts import cors_origin, host_name
        from edgekit.server.pool import Pool
        from edgekit.server.request_log import JsonLines
        from edgekit.server.shutdown import DrainingServer
    except ModuleNotFoundError as error:
        raise BackendError(f"The server needs {error.name}: {extra_hint('serve')}") from error
    if api_key == "":
        raise InputError("The API key is empty.")
    max_bytes = None if max_request_size is None else parse_size("max_request_size", max_request_size)
    for name in allow_host or ():
        if not host_name(name) or set(name) & set("*, "):
            raise InputError(f"--allow-host takes one name, such as llm.example.com, not {name!r}.")
    hosts = frozenset(map(host_name, [host, *(allow_host or ())])) - {""}
    origins = frozenset(map(cors_origin, cors or ()))
    check_choice("--log-format", log_format, ["text", "json"])
    if revision is not None and len(models or ()) != 1:
        raise InputError("--revision is for one MODEL. For several, write owner/name@REVISION, or use --config.")
    named = [at_revision(model, revision) for model in models or ()]
    limit = None if loading["memory_limit"] is None else parse_size("memory_limit", loading["memory_limit"])
    loading["prefix_cache"] = prefix_cache or server_prefix_bytes(limit or available_memory() or 0)
    common = ModelSettings("", loading, defaults, tuple(prefix or ()))
    share_one_arena()
    pool = Pool(partial(read_models, named, config, common), limit, idle_seconds)
    signal.signal(signal.SIGHUP, lambda *_: setattr(pool, "wants_reload", True))
    logging.getLogger("edgekit.requests").disabled = no_request_log
    if log_format == "json":  # its lines and bars are plain, and what fails is reported here too
        os.environ |= {"HF_HUB_VERBOSITY": "critical", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    for handler in log.handlers:
        handler.setFormatter(JsonLines() if log_format == "json" else None)
        for library in ("uvicorn", "asyncio"):
            logging.getLogger(library).addHandler(handler)
    with _listen(host, port) as listener, closing(pool):  # first, so that a port in use is known before any load
        pool.check_all()
        address, port = listener.getsockname()[:2]
        is_loopback = ipaddress.ip_address(address).is_loopback
        if not api_key and not is_loopback:
            log.warning("Anyone who reaches this machine can use the model. Set EDGEKIT_API_KEY.")
        if not api_key and "*" in origins:
            log.warning("Any web page that you open can use the model. Set EDGEKIT_API_KEY.")
        checked = hosts if allow_host or (is_loopback and not api_key) else None
        settings = Settings(api_key, max_queue, max_bytes, checked, origins, inline_reasoning, log_prompts)
        server = DrainingServer(Server(pool, settings), drain_seconds)
        # uvicorn raises the signal again once it has drained, and that is a clean end.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        shown = f"[{address}]" if ":" in address else address
        log.info("Serving %s at http://%s:%d/v1", ", ".join(pool.versions), shown, port)
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, and pieces are small
    return listener
