"""SGLang: its HTTP server, and its gRPC scheduler."""

from collections.abc import Sequence
from typing import Any, ClassVar

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from corral.domain.engine_reports import EngineInfo
from corral.domain.images import Image
from corral.domain.workers import Handoff
from corral.engines.fields import launch_arguments, positive_int, read_room_handoff, scheduler_sampling
from corral.engines.grpc import GrpcEngine
from corral.engines.http import HttpEngine, TokenRoutes
from corral.engines.inference import EngineRequest, KvTransfer, Room
from corral.engines.media.packer import Packer, grid_tensors


class SglangHttp(HttpEngine):
    name = "sglang"
    owners = ("sglang", "nvidia")
    gauges = ("sglang:token_usage", "sglang:num_running_reqs", "sglang:num_queue_reqs")
    counters = ("sglang:prompt_tokens_total", "sglang:generation_tokens_total")
    batches_in_chunks = True
    token_routes: ClassVar = TokenRoutes("/v1", "prompt", "add_special_tokens", "text")
    takes_template_variables = True
    early_usage_fields: ClassVar = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}

    def rank_fields(self, rank: int) -> dict[str, Any]:
        return {"data_parallel_rank": rank}

    def prefill_fields(self, path: str, transfer: KvTransfer) -> dict[str, Any]:
        return _room_fields(transfer.rooms, routed_dp_rank=transfer.prefill_rank)

    def decode_fields(self, transfer: KvTransfer, rank: int | None) -> dict[str, Any]:
        return _room_fields(transfer.rooms, routed_dp_rank=rank, disagg_prefill_dp_rank=transfer.prefill_rank)

    async def version(self) -> str | None:
        return self._version_in(await self._server_info())

    async def count_ranks(self) -> int | None:
        return positive_int((await self._server_info()).get("dp_size"))

    async def describe(self) -> EngineInfo:
        models, info = await self.describe_models(), await self._server_info()
        device = self.quote(str(info.get("device") or "")) or None
        return EngineInfo(models, self._version_in(info), device, handoff=read_room_handoff(info))

    async def count_cache_tokens(self, metrics: bytes) -> int | None:
        return positive_int((await self._server_info()).get("max_total_num_tokens"))

    def _version_in(self, info: dict[str, Any]) -> str | None:
        return self.quote(str(info.get("version", "unknown"))) if "model_path" in info else None

    async def _server_info(self) -> dict[str, Any]:
        # Older releases have only the second route.
        return await self.get_object("/server_info") or await self.get_object("/get_server_info")


def _room_fields(rooms: Sequence[Room], **ranks: int | None) -> dict[str, Any]:
    """For several choices, each field is a list."""
    each = [room.fields for room in rooms]
    fields = each[0] if len(each) == 1 else {name: [one[name] for one in each] for name in each[0]}
    return fields | {name: rank for name, rank in ranks.items() if rank is not None}


class SglangGrpc(GrpcEngine):
    name = "sglang"
    title = "SGLang"
    messages = pb
    stub_class = SglangSchedulerStub
    lacks = ("seed",)
    room_bits = 31

    def generate_request(self, request: EngineRequest) -> pb.GenerateRequest:
        sampling = request.sampling
        return pb.GenerateRequest(
            request_id=request.request_id,
            tokenized=self.tokenized(request.prompt_ids),
            sampling_params=pb.SamplingParams(**scheduler_sampling(request)),
            return_logprob=sampling.logprobs is not None,
            top_logprobs_num=sampling.logprobs or 0,
            logprob_start_len=0 if sampling.prompt_logprobs else -1,
            data_parallel_rank=request.rank,
            log_metrics=True,
            disaggregated_params=request.room_fields,
            stream=request.stream,
        )

    def add_images(self, message: pb.GenerateRequest, request: EngineRequest, packer: Packer) -> None:
        if request.pixels:  # it cannot be told of an image without its pixels
            message.mm_inputs.CopyFrom(sglang_inputs(request.images, packer))

    def read_max_prompt_tokens(self, info: pb.GetModelInfoResponse) -> int | None:
        return positive_int(info.max_req_input_len - 1)  # it refuses a prompt of that very length

    def read_handoff(self, server_info: pb.GetServerInfoResponse) -> Handoff:
        return read_room_handoff(launch_arguments(server_info))

    def abort_request(self, request_id: str) -> pb.AbortRequest:
        return pb.AbortRequest(request_id=request_id, reason="the router left")

    def read_version(self, server_info: pb.GetServerInfoResponse) -> str:
        return server_info.sglang_version


def sglang_inputs(images: Sequence[Image], packer: Packer) -> pb.MultimodalInputs:
    """All images in one tensor, always inline. SGLang fills every position of a range with an embedding."""
    inputs = pb.MultimodalInputs(im_token_id=images[0].placeholder_token_id)
    for image in images:
        for span in image.placeholders:
            inputs.mm_placeholders.add(offset=span.offset, length=span.length)
    for name, tensor in grid_tensors(images).items():
        packer.fill(inputs.model_specific_tensors[name], tensor)
    packer.fill(inputs.pixel_values, packer.pixels(images))
    return inputs
