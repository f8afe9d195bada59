"""The `corral worker` command. Importing it needs only click, so the control plane can mount it."""

import json
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import click

from corral_common import logs
from corral_worker.registration.addresses import control_plane_url

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXTRA_MODULES = ("torch", "numpy", "safetensors", "grpc_health", "h2", "llguidance")
ROLES = ("regular", "encode", "prefill", "decode")
DEFAULT_BOOTSTRAP_PORT = 8998
POSITIVE = click.IntRange(min=1)


def _option(flag: str, **attributes: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    variable = "CORRAL_" + flag.removeprefix("--").replace("-", "_").upper()
    attributes.setdefault("show_default", True)
    return click.option(flag, envvar=variable, show_envvar=True, **attributes)


def _checked_url(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    try:
        return None if value is None else control_plane_url(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _checked_key(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    key = value and value.strip()  # a key read from a file often ends in a newline
    if key and not key.isprintable():
        raise click.BadParameter("it contains a control character")
    return key


@click.command("worker")
@_option("--model", default=DEFAULT_MODEL, help="A Hugging Face name or a folder.")
@_option("--served-model-name", show_default="the --model value", help="The name that clients ask for.")
@_option(
    "--role",
    type=click.Choice(ROLES, case_sensitive=False),
    default="regular",
    help="The stage of each request that this worker runs; regular runs all of them.",
)
@_option("--host", default="127.0.0.1", help="The address to listen on.")
@_option("--port", type=click.IntRange(0, 65535), default=50051, help="0 picks a free one.")
@_option(
    "--bootstrap-port",
    type=click.IntRange(0, 65535),
    show_default=str(DEFAULT_BOOTSTRAP_PORT),
    help="Where other workers fetch from an encode or prefill worker. 0 picks a free one.",
)
@_option(
    "--transfer-backend",
    type=click.Choice(("grpc", "mooncake"), case_sensitive=False),
    default="grpc",
    help="How embeddings and KV move. The same for all of a model's workers.",
)
@_option(
    "--mooncake-protocol",
    type=click.Choice(("tcp", "rdma"), case_sensitive=False),
    default="tcp",
    help="What the mooncake backend moves them over. The same for all of a model's workers.",
)
@_option(
    "--room-timeout-secs",
    type=click.FloatRange(min=0, min_open=True),
    default=120.0,
    help="How long either side of a transfer of embeddings or KV waits for the other.",
)
@_option(
    "--transfer-buffer-mb",
    type=POSITIVE,
    show_default="the KV cache's size or 1024, up to a quarter of the memory",
    help="KV that a prefill or decode worker may hold in main memory, outside its cache.",
)
@_option("--language-only", is_flag=True, help="A prefill worker that leaves images to encode workers.")
@_option(
    "--embedding-cache-mb", type=click.IntRange(min=0), default=256, help="Image embeddings kept for later requests."
)
@_option("--grpc-max-message-mb", type=click.IntRange(1, 2047), default=256, help="The size limit of a request.")
@_option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
@_option("--threads", type=POSITIVE, show_default="the available cores", help="CPU threads for the model.")
@_option(
    "--kernels",
    type=click.Choice(("auto", "triton", "torch"), case_sensitive=False),
    default="auto",
    help="auto is Triton on a GPU. On a CPU, triton runs in its slow interpreter.",
)
@_option("--disable-cuda-graphs", is_flag=True, help="Run decode steps eagerly.")
@_option("--cache-mb", type=POSITIVE, show_default="from free memory", help="The size of the KV cache in MiB.")
@_option(
    "--memory-share",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    help="Without --cache-mb, the fraction of a shared device's memory to use.",
)
@_option(
    "--context-length",
    type=click.IntRange(min=2),
    show_default="the model's",
    help="The limit on prompt plus output tokens.",
)
@_option("--max-running-requests", type=POSITIVE, default=64, help="Requests in the batch at once.")
@_option(
    "--max-waiting-requests", type=click.IntRange(min=0), default=1024, help="Requests that may queue for the batch."
)
@_option(
    "--shutdown-grace-secs",
    type=click.FloatRange(min=0),
    default=30.0,
    help="How long accepted requests may run on after SIGTERM.",
)
@_option(
    "--register",
    metavar="URL",
    callback=_checked_url,
    help="A control plane to register with at start, and to ask for a drain at SIGTERM.",
)
@_option(
    "--advertise-url",
    metavar="URL",
    show_default="the bound address, or the host name for a wildcard",
    help="Where the control plane and its routers reach this worker.",
)
@_option("--admin-key", callback=_checked_key, help="The control plane's admin key, if it has one.")
@_option(
    "--metrics-port",
    type=click.IntRange(0, 65535),
    help="Serve Prometheus metrics on this port of --host. 0 picks a free one.",
)
@_option(
    "--log-format",
    type=click.Choice(logs.FORMATS, case_sensitive=False),
    default="text",
    help="The form of log lines.",
)
@_option(
    "--log-level",
    type=click.Choice(logs.LEVELS, case_sensitive=False),
    default="info",
    help="info has a line for each request.",
)
@_option("--exit-with-stdin", is_flag=True, hidden=True)
@click.option("--print-json", is_flag=True, hidden=True)  # for a parent process that needs the URL
def main(exit_with_stdin: bool, print_json: bool, log_format: str, log_level: str, **options: Any) -> None:
    """Serve one model over gRPC."""
    if options["advertise_url"] and not options["register"]:
        raise click.UsageError("--advertise-url needs --register")
    if options["role"] in ("encode", "prefill"):
        if options["bootstrap_port"] is None:
            options["bootstrap_port"] = DEFAULT_BOOTSTRAP_PORT
    elif options["bootstrap_port"] is not None:
        raise click.UsageError("--bootstrap-port needs --role encode or prefill")
    if options["language_only"] and options["role"] not in ("prefill", "decode"):
        raise click.UsageError("--language-only needs --role prefill or decode")
    if missing := [module for module in EXTRA_MODULES if find_spec(module) is None]:
        raise click.ClickException(f"{missing[0]} is missing; install Corral's `worker` extra: pip install '.[worker]'")

    from corral_worker import process
    from corral_worker.errors import EngineFailed, StartupError, describe
    from corral_worker.settings import Settings

    if exit_with_stdin:
        process.watch_stdin()
    options["served_model_name"] = options["served_model_name"] or options["model"]
    options["threads"] = options["threads"] or process.available_cores()
    settings = Settings(**options)
    process.limit_threads(settings.threads)
    process.allow_many_connections()
    process.quiet_libraries(log_format)
    logs.set_up_logging("corral_worker", log_format, log_level)

    import uvloop

    from corral_worker.server.lifecycle import serve

    def print_url(url: str) -> None:
        print(json.dumps({"url": url}) if print_json else f"listening on {url}", flush=True)

    try:
        # Not `run`, which on exit would wait for threads that are inside torch or a download.
        uvloop.new_event_loop().run_until_complete(serve(settings, print_url))
    except (StartupError, EngineFailed) as error:
        click.echo(f"Error: {describe(error)}", err=True)
        process.exit_now(1)
    process.exit_now(0)
