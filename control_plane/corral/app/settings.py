"""The settings of `corral serve`. Each field is a flag, and an environment variable CORRAL_<NAME>."""

import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import click
from msgspec import inspect

from corral.app.options import Command, FiniteFloat, Origins, RootPath, Words, flag_of, option, option_of_type
from corral.domain.check_policy import CheckPolicy
from corral.domain.deployment_rights import DeploymentRights
from corral.domain.deployment_specs import LOCAL_ENGINES, NAMESPACE_PATTERN
from corral.domain.images import ImageSettings
from corral.domain.policies import POLICY_NAMES, Parameters, PolicyName
from corral.domain.specs import Role
from corral_common import logs

DEFAULT_PORT = 30000
PARTS = ("api", "jobs", "router")

_POSITIVE = FiniteFloat(min=0, min_open=True)
_COUNT = click.IntRange(min=1)
_NOT_NEGATIVE = FiniteFloat(min=0)
_POLICY = click.Choice(POLICY_NAMES, case_sensitive=False)
_LOG_LEVEL = click.Choice(logs.LEVELS, case_sensitive=False)
_COLLECTOR = re.compile(r"(https?://)?([\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}/?", re.ASCII)
_FILE = click.Path(path_type=Path)
_IMAGES = ImageSettings()


def _setting(default: Any, kind: Any, help: str) -> Any:
    return field(default=default, metadata={"type": kind, "help": help})


def default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "corral"


@dataclass(frozen=True, repr=False)
class Settings:
    host: str = _setting("127.0.0.1", str, "Address to listen on. Any but loopback requires keys.")
    port: int = _setting(DEFAULT_PORT, click.IntRange(0, 65535), "Port for the API and inference; 0 picks one.")
    data_dir: Path = _setting(
        default_data_dir, click.Path(path_type=Path), "The data folder.  [default: ~/.local/share/corral]"
    )
    database_url: str | None = _setting(None, str, "A PostgreSQL URL.  [default: SQLite in the data folder]")
    redis_url: str | None = _setting(None, str, "A Redis URL, to notify other processes of changes at once.")
    only: str = _setting(",".join(PARTS), str, "The parts that this process runs, separated by commas.")
    router_processes: int = _setting(1, click.IntRange(1, 256), "Processes that serve the port, each on a core.")
    disable_shared_placement: bool = _setting(False, bool, "Tell other routers nothing, and hear nothing from them.")
    admin_key: str | None = _setting(None, str, "Key for the admin API; also works for inference.")
    api_key: str | None = _setting(None, str, "Key that inference requests must carry.")
    allow_anonymous_inference: bool = _setting(False, bool, "Serve inference without a key on any address.")
    secret_key: str | None = _setting(None, str, "Encrypts workers' keys.  [default: generated in the data folder]")
    fallback_secret_key: str | None = _setting(None, str, "A second key that only decrypts, for a rotation.")
    policy: PolicyName = _setting("cache_and_load", _POLICY, "Routing policy for models that set none.")
    encode_policy: PolicyName = _setting("consistent_hashing", _POLICY, "Default policy for encode workers.")
    prefill_policy: PolicyName | None = _setting(None, _POLICY, "Policy for prefill workers.  [default: --policy]")
    decode_policy: PolicyName | None = _setting(None, _POLICY, "Policy for decode workers.  [default: --policy]")
    load_monitor_interval: float = _setting(10, _POSITIVE, "Seconds between polls of a worker's load.")

    tls_cert_path: Path | None = _setting(None, _FILE, "Serve HTTPS with this PEM certificate chain.")
    tls_key_path: Path | None = _setting(None, _FILE, "The PEM key of --tls-cert-path.")
    client_cert_path: Path | None = _setting(None, _FILE, "A PEM certificate chain for mutual TLS to workers.")
    client_key_path: Path | None = _setting(None, _FILE, "The PEM key of --client-cert-path.")
    ca_cert_paths: tuple[str, ...] = _setting((), Words("PATH..."), "PEM CAs to trust for workers, with the system's.")
    cors_allowed_origins: tuple[str, ...] = _setting(
        (), Origins("ORIGIN..."), "Origins whose pages may call inference and the REST API, or * for any."
    )
    root_path: str = _setting("", RootPath(), "The path prefix under which a proxy serves Corral, such as /corral.")

    fleet: Path | None = _setting(None, _FILE, "A fleet file to apply at start, without pruning.")
    worker_urls: tuple[str, ...] = _setting((), Words("URL..."), "Workers to register.")
    encode: tuple[str, ...] = _setting((), Words("URL [PORT|none]"), "An encode worker, and its bootstrap port.")
    prefill: tuple[str, ...] = _setting((), Words("URL [PORT|none]"), "A prefill worker, and its bootstrap port.")
    decode: tuple[str, ...] = _setting((), Words("URL"), "A decode worker.")
    pd_disaggregation: bool = _setting(False, bool, "Refuse to start without prefill and decode workers.")
    epd_disaggregation: bool = _setting(False, bool, "Refuse to start without encode, prefill and decode workers.")

    service_discovery: bool = _setting(False, bool, "Register the Kubernetes pods that the selectors match.")
    discovery_provider: str | None = _setting(None, click.Choice(["kubernetes"]), "The same as --service-discovery.")
    selector: tuple[str, ...] = _setting((), Words("KEY=VALUE..."), "Labels of regular workers' pods.")
    encode_selector: tuple[str, ...] = _setting((), Words("KEY=VALUE..."), "Labels of encode workers' pods.")
    prefill_selector: tuple[str, ...] = _setting((), Words("KEY=VALUE..."), "Labels of prefill workers' pods.")
    decode_selector: tuple[str, ...] = _setting((), Words("KEY=VALUE..."), "Labels of decode workers' pods.")
    service_discovery_namespace: str | None = _setting(None, str, "The namespace to watch.  [default: all]")
    service_discovery_port: int = _setting(80, click.IntRange(1, 65535), "Default port of a pod's engine.")
    service_discovery_api_key: str | None = _setting(None, str, "API key for the pods' engines.")
    model_id_from: str | None = _setting(None, str, "A pod's model id: namespace, label:KEY or annotation:KEY.")

    local_engines: tuple[str, ...] = _setting(
        (),
        Words("ENGINE..."),
        f"What deployments may start on this machine: {', '.join(LOCAL_ENGINES)}.  [default: none; corral under up]",
    )
    local_engines_host: str = _setting("127.0.0.1", str, "The address that local replicas listen on, for routers.")
    deployment_namespaces: tuple[str, ...] = _setting(
        (), Words("NAMESPACE..."), "Kubernetes namespaces in which deployments may create pods."
    )

    worker_startup_timeout_secs: float = _setting(1800, _POSITIVE, "How long registration waits for an engine.")
    worker_startup_check_interval: float = _setting(2, _POSITIVE, "Maximum seconds between registration attempts.")
    drain_timeout_secs: float = _setting(1800, _POSITIVE, "Default deadline of a drain.")
    job_queue_concurrency: int = _setting(200, _COUNT, "Jobs that may run at once. Waiting ones do not count.")
    history_days: float = _setting(14, _POSITIVE, "How long finished jobs and events are kept.")
    hooks_dir: Path | None = _setting(
        None,
        click.Path(exists=True, file_okay=False, path_type=Path),
        "The folder of the programs that exec steps may run.  [default: none may]",
    )

    health_check_endpoint: str = _setting("/health", str, "Route probed on HTTP workers.")
    health_check_interval_secs: float = _setting(5, _POSITIVE, "Time between a worker's probes.")
    health_checks_per_sec: float = _setting(200, _POSITIVE, "Probe rate limit; larger fleets are probed less often.")
    health_check_timeout_secs: float = _setting(3, _POSITIVE, "Timeout of one probe.")
    health_failure_threshold: int = _setting(3, _COUNT, "Consecutive failed probes that make a worker not_ready.")
    health_success_threshold: int = _setting(1, _COUNT, "Consecutive good probes that make a worker ready again.")
    model_info_interval_secs: float = _setting(60, _POSITIVE, "Time between polls of a worker's models.")
    disable_health_check: bool = _setting(False, bool, "Do not probe workers once they are registered.")
    disable_builtin_check: bool = _setting(False, bool, "Send no check to a model that declares none.")

    retry_max_retries: int = _setting(5, click.IntRange(min=0), "Maximum retries of a request on other workers.")
    retry_initial_backoff_ms: float = _setting(50, _NOT_NEGATIVE, "Backoff before retrying a worker's error response.")
    retry_max_backoff_ms: float = _setting(30_000, _NOT_NEGATIVE, "Maximum backoff.")
    retry_backoff_multiplier: float = _setting(1.5, FiniteFloat(1, 100), "Factor by which the backoff grows.")
    retry_jitter_factor: float = _setting(0.2, FiniteFloat(0, 1), "Random variation of the backoff, as a fraction.")
    retry_budget_ratio: float = _setting(0.2, _NOT_NEGATIVE, "Retries of error responses allowed per request.")
    disable_retries: bool = _setting(False, bool, "Never fail over.")
    cb_failure_threshold: int = _setting(5, _COUNT, "Consecutive failures that open a worker's circuit.")
    cb_success_threshold: int = _setting(2, _COUNT, "Successful trial requests that close a circuit.")
    cb_timeout_duration_secs: float = _setting(10, _POSITIVE, "How long a circuit stays open before a trial request.")
    disable_circuit_breaker: bool = _setting(False, bool, "Never open a circuit.")

    header_read_timeout_secs: float = _setting(30, _POSITIVE, "Timeout for request headers, or a pause in the body.")
    send_timeout_secs: float = _setting(60, _POSITIVE, "Timeout for a client that has stopped reading.")
    request_timeout_secs: float = _setting(1800, _POSITIVE, "Overall timeout of an inference request.")
    first_token_timeout_secs: float | None = _setting(
        None, _POSITIVE, "Time for a first token, after which a request moves to another worker.  [default: none]"
    )
    stream_idle_timeout_secs: float = _setting(300, _POSITIVE, "Timeout between chunks of a worker's response.")
    sse_keepalive_secs: float | None = _setting(
        None,
        _NOT_NEGATIVE,
        "Longest silence in a stream; 0 sends no keep-alives.  [default: 10, and 50 before its first token]",
    )
    max_concurrent_requests: int = _setting(-1, click.IntRange(min=-1), "Requests served at once; -1 is no limit.")
    max_payload_size: int = _setting(64 << 20, _COUNT, "Largest inference request, in bytes.")
    queue_size: int | None = _setting(
        None,
        click.IntRange(min=0),
        "Requests that may wait in a queue; more get 429. Unset, 10,000 for workers and 100 at a router's own limits.",
    )
    queue_timeout_secs: float | None = _setting(
        None,
        _POSITIVE,
        "How long a request may wait in a queue. Unset, 600 for a worker and 60 at a router's own limits.",
    )
    queue_max_mb: int = _setting(512, _COUNT, "MiB that the requests that wait for workers may hold.")
    slow_request_secs: float = _setting(2, _POSITIVE, "A request whose first token takes this long is kept as slow.")
    grpc_max_message_mb: int = _setting(256, click.IntRange(1, 2047), "Largest gRPC message, in MiB.")
    shutdown_grace_period_secs: float = _setting(180, _POSITIVE, "Time that open requests get after SIGTERM.")

    responses_ttl_secs: float = _setting(86_400, _POSITIVE, "How long a response of the Responses API is stored.")
    responses_max_mb: int = _setting(
        1024, click.IntRange(0, 1 << 30), "Room for stored responses in the database, in MiB; 0 stores none."
    )

    max_images: int = _setting(_IMAGES.max_images, _COUNT, "Maximum images per request to a gRPC worker.")
    max_image_bytes: int = _setting(_IMAGES.max_image_bytes, _COUNT, "Largest image file.")
    max_image_pixels: int = _setting(_IMAGES.max_image_pixels, _COUNT, "Largest image, as width times height.")
    max_image_requests: int = _setting(32, _COUNT, "Concurrent image requests, each counted until its first token.")
    image_fetch_timeout_secs: float = _setting(_IMAGES.image_fetch_timeout_secs, _POSITIVE, "Time to fetch an image.")
    allow_private_image_urls: bool = _setting(False, bool, "Fetch images from private and loopback addresses too.")
    image_cache_mb: int = _setting(_IMAGES.image_cache_mb, click.IntRange(min=0), "Memory for preprocessed images.")
    multimodal_tensor_transport: Literal["inline", "shm", "auto"] = _setting(
        "inline",
        click.Choice(("inline", "shm", "auto"), case_sensitive=False),
        "auto uses shared memory where a worker shares it; shm also where a worker reports no namespace.",
    )

    log_format: str = _setting("text", click.Choice(logs.FORMATS, case_sensitive=False), "The format of log lines.")
    log_level: str = _setting(
        "warning", _LOG_LEVEL, "info adds a line for each request, failed attempt and routine event."
    )
    enable_trace: bool = _setting(False, bool, "Send OpenTelemetry traces. It needs the otel extra.")
    otlp_traces_endpoint: str = _setting("localhost:4317", str, "The collector, over gRPC; https://HOST:PORT for TLS.")

    parameters: Parameters = field(default_factory=Parameters)

    @classmethod
    def from_options(cls, **options: Any) -> "Settings":
        given = {name: options.pop(name) for name in Parameters.__struct_fields__}
        return cls(**options, parameters=Parameters(**given))

    @property
    def default_policies(self) -> dict[Role, PolicyName]:
        prefill, decode = self.prefill_policy or self.policy, self.decode_policy or self.policy
        return {"regular": self.policy, "encode": self.encode_policy, "prefill": prefill, "decode": decode}

    @property
    def check_policy(self) -> CheckPolicy:
        return CheckPolicy(not self.disable_builtin_check, self.first_token_timeout_secs)

    @property
    def deployment_rights(self) -> DeploymentRights:
        engines = (word.lower() for word in _split(self.local_engines))
        return DeploymentRights(tuple(word for word in engines if word != "none"), _split(self.deployment_namespaces))

    @property
    def images(self) -> ImageSettings:
        return ImageSettings(**{setting.name: getattr(self, setting.name) for setting in fields(ImageSettings)})

    @property
    def names_certificates(self) -> bool:
        return bool(self.tls_cert_path or self.client_cert_path or self.ca_cert_paths)

    @property
    def parts(self) -> set[str]:
        return set(self.only.lower().replace(",", " ").split())

    def __post_init__(self) -> None:
        if not self.parts or not self.parts.issubset(PARTS):
            raise click.BadParameter(f"it takes one or more of {','.join(PARTS)}", param_hint="--only")
        for name in ("host", "admin_key", "api_key", "secret_key", "fallback_secret_key"):
            value = getattr(self, name)
            if value is not None and (not value or value != value.strip()):
                raise click.BadParameter("it is empty, or has a space at one end", param_hint=flag_of(name))
        for pair in (("tls_cert_path", "tls_key_path"), ("client_cert_path", "client_key_path")):
            for name, other in (pair, pair[::-1]):
                if getattr(self, name) and not getattr(self, other):
                    raise click.BadParameter(f"it needs {flag_of(other)} too", param_hint=flag_of(name))
        if "*" in self.cors_allowed_origins and len(set(self.cors_allowed_origins)) > 1:
            raise click.BadParameter("give * alone, or only origins", param_hint="--cors-allowed-origins")
        if self.max_concurrent_requests == 0:
            raise click.BadParameter("0 would serve nothing; -1 is no limit", param_hint="--max-concurrent-requests")
        if not self.health_check_endpoint.startswith("/"):
            raise click.BadParameter("it must start with /", param_hint=flag_of("health_check_endpoint"))
        if not _COLLECTOR.fullmatch(self.otlp_traces_endpoint):
            message = "it takes the HOST:PORT of a collector's OTLP gRPC receiver, with no path"
            raise click.BadParameter(message, param_hint=flag_of("otlp_traces_endpoint"))
        if self.otlp_traces_endpoint != Settings.otlp_traces_endpoint and not self.enable_trace:
            raise click.BadParameter("it does nothing without --enable-trace", param_hint="--otlp-traces-endpoint")
        if self.router_processes > 1 and "router" not in self.parts:
            raise click.BadParameter("--only leaves the router out", param_hint="--router-processes")
        self._check_deployment_flags()

    def _check_deployment_flags(self) -> None:
        for engine in set(self.deployment_rights.local_engines) - set(LOCAL_ENGINES):
            raise click.BadParameter(
                f"{engine!r} is not one of {', '.join(LOCAL_ENGINES)}", param_hint="--local-engines"
            )
        for namespace in self.deployment_rights.namespaces:
            if not re.match(NAMESPACE_PATTERN, namespace):
                raise click.BadParameter(f"{namespace!r} cannot name a namespace", param_hint="--deployment-namespaces")
        if self.local_engines_host in ("", "0.0.0.0", "::"):
            raise click.BadParameter("routers connect to it, so give one address", param_hint="--local-engines-host")


def _split(words: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(" ".join(words).replace(",", " ").split()))


def settings_options(command: Command) -> Command:
    parameters = inspect.type_info(Parameters)
    assert isinstance(parameters, inspect.StructType)
    for parameter in reversed(parameters.fields):
        command = option(parameter.name, default=parameter.default, **option_of_type(parameter.type))(command)
    for setting in reversed([setting for setting in fields(Settings) if setting.metadata]):
        kind, default = setting.metadata["type"], setting.default
        shape = {"is_flag": True} if kind is bool else {"type": kind, "multiple": isinstance(kind, Words)}
        help = setting.metadata["help"]
        command = option(setting.name, default=default, help=help, show_default=not callable(default), **shape)(command)
    return command
