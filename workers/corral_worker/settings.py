from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    """The flags of `corral worker`, with their defaults resolved."""

    model: str
    served_model_name: str
    role: str
    host: str
    port: int
    bootstrap_port: int | None  # only encode and prefill have one
    transfer_backend: str
    mooncake_protocol: str
    room_timeout_secs: float
    transfer_buffer_mb: int | None
    language_only: bool
    embedding_cache_mb: int
    grpc_max_message_mb: int
    device: str
    threads: int
    kernels: str
    disable_cuda_graphs: bool
    cache_mb: int | None
    memory_share: float
    context_length: int | None
    max_running_requests: int
    max_waiting_requests: int
    shutdown_grace_secs: float
    metrics_port: int | None
    register: str | None
    advertise_url: str | None
    admin_key: str | None = field(repr=False)
