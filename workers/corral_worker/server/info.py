"""What the worker reports about itself: its model, tokenizer, settings and load."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata

from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_common.shm import shm_namespace_id
from corral_worker.kernels import PAGE_SIZE
from corral_worker.server.worker import Worker

TOKENIZER_CHUNK_BYTES = 64 * 1024

try:
    VERSION = f"corral-{metadata.version('corral')}"
except metadata.PackageNotFoundError:  # run from a source tree
    VERSION = "corral"


def model_info(worker: Worker) -> pb.GetModelInfoResponse:
    settings, model, config = worker.settings, worker.model, worker.model.config
    return pb.GetModelInfoResponse(
        model_path=model.path,
        tokenizer_path=model.path,
        served_model_name=settings.served_model_name,
        model_type=config.model_type,
        architectures=[config.architecture],
        max_context_length=model.context_length,
        max_req_input_len=model.context_length - 1,
        vocab_size=config.vocab_size,
        eos_token_ids=sorted(config.eos_tokens),
        pad_token_id=config.pad_token,
        bos_token_id=config.bos_token,
        default_sampling_params_json=json.dumps(config.sampling_defaults) if config.sampling_defaults else "",
        model_dtype=model.dtype,
        supports_vision=bool(config.vision),
        supports_multimodal=bool(config.vision),
        supported_modalities=[common_pb2.IMAGE] if config.vision else [],
        multimodal_encoder_dtype=model.dtype if config.vision else "",
    )


def tokenizer_chunks(archive: bytes) -> Iterator[common_pb2.GetTokenizerChunk]:
    for start in range(0, len(archive), TOKENIZER_CHUNK_BYTES):
        end = start + TOKENIZER_CHUNK_BYTES
        digest = hashlib.sha256(archive).hexdigest() if end >= len(archive) else ""
        yield common_pb2.GetTokenizerChunk(data=archive[start:end], sha256=digest)


def server_info(worker: Worker, started: datetime) -> pb.GetServerInfoResponse:
    settings, model, load = worker.settings, worker.model, worker.load()
    info = pb.GetServerInfoResponse(
        active_requests=load.running + load.waiting,
        uptime_seconds=(datetime.now(UTC) - started).total_seconds(),
        max_total_num_tokens=model.cache_tokens,
        tokenspeed_version=VERSION,
    )
    resolved: dict[str, str | int | None] = {
        "device": model.device,
        "kernels": model.kernels,
        "context_length": model.context_length,
        "transfer_buffer_mb": worker.buffer.size >> 20,
        "language_only": bool(model.config.vision and not model.tower),
        # TokenSpeed's names.
        "disaggregation_mode": "null" if settings.role == "regular" else settings.role,
        "disaggregation_bootstrap_port": settings.bootstrap_port,
        "disaggregation_transfer_backend": settings.transfer_backend,
    }
    info.server_args.update({name: value for name, value in asdict(settings).items() if name != "admin_key"} | resolved)
    info.scheduler_info.update(
        {"page_size": PAGE_SIZE, "kernels": model.kernels, "shm_namespace_id": shm_namespace_id() or ""}
    )
    info.start_time.FromDatetime(started)
    return info


def loads(worker: Worker) -> pb.GetLoadsResponse:
    """Fills every section, whichever were requested, since all are cheap."""
    settings, model, load = worker.settings, worker.model, worker.load()
    usage = load.used_tokens / max(model.cache_tokens, 1)
    rank = pb.SchedulerLoad(
        num_running_reqs=load.running,
        num_waiting_reqs=load.waiting,
        num_total_reqs=load.running + load.waiting,
        num_used_tokens=load.used_tokens,
        num_waiting_uncached_tokens=load.waiting_tokens,
        max_total_num_tokens=model.cache_tokens,
        max_running_requests=settings.max_running_requests,
        token_usage=usage,
        active_token_usage=usage,
        cache_hit_rate=load.cache_hit_rate,
        gen_throughput=load.tokens_per_sec,
        utilization=load.running / settings.max_running_requests,
        memory=pb.MemoryMetrics(
            weight_gb=model.weight_bytes / 2**30,
            kv_cache_gb=model.cache_bytes / 2**30,
            token_capacity=model.cache_tokens,
        ),
        queues=pb.QueueMetrics(waiting=load.waiting, retracted=load.preempted),
    )
    aggregate = pb.AggregateMetrics(
        total_running_reqs=rank.num_running_reqs,
        total_waiting_reqs=rank.num_waiting_reqs,
        total_reqs=rank.num_total_reqs,
        avg_token_usage=rank.token_usage,
        avg_throughput=rank.gen_throughput,
        avg_utilization=rank.utilization,
    )
    now = datetime.now(UTC).isoformat()
    return pb.GetLoadsResponse(timestamp=now, version=VERSION, dp_rank_count=1, loads=[rank], aggregate=aggregate)


def gauges(worker: Worker) -> dict[str, float]:
    """The values of `metrics.GAUGES`."""
    held = worker.holdings()
    return {
        "running_requests": held.running,
        "waiting_requests": held.waiting,
        "kv_used_tokens": held.pages * PAGE_SIZE,
        "kv_capacity_tokens": worker.model.cache_tokens,
        "rooms": held.rooms,
        "buffered_bytes": held.buffered_bytes,
    }
