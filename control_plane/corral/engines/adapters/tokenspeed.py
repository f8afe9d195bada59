"""The TokenSpeed scheduler protocol, which Corral's own worker also speaks."""

import asyncio
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import replace
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb
from smg_grpc_proto.generated.tokenspeed_encoder_pb2 import DESCRIPTOR, EncodeRequest
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2_grpc import TokenSpeedSchedulerStub

from corral.domain.engine_errors import EngineError
from corral.domain.images import Image
from corral.domain.workers import DeferredGrammars, Handoff, PixelIntake
from corral.engines.fields import launch_arguments, pixel_dtype, read_room_handoff, scheduler_sampling, seed_in
from corral.engines.grpc import GrpcEngine
from corral.engines.inference import EngineRequest, Room, Sampling, Tokens
from corral.engines.media.packer import Packer, grid_tensors
from corral.transport.grpc import RpcFailed

_ENCODE = DESCRIPTOR.services_by_name["TokenSpeedEncoder"].methods_by_name["Encode"]
_AUTHORITY = re.compile(r"(?:\[[\w:.%]+\]|[\w.-]+):\d+")
_OWN_VERSION_PREFIX = "corral"
FAILED_PEER_TRAILER = "corral-failed-peer"


class TokenSpeedGrpc(GrpcEngine):
    name = "tokenspeed"
    title = "TokenSpeed"
    messages = pb
    stub_class = TokenSpeedSchedulerStub
    lacks = ("prompt_logprobs",)

    def generate_request(self, request: EngineRequest) -> pb.GenerateRequest:
        sampling, seed = request.sampling, seed_in(64, request.sampling)
        # With no_stop_trim it sends the token that stopped it, like the other engines.
        params = pb.SamplingParams(**scheduler_sampling(request), sampling_seed=seed, no_stop_trim=True)
        if params.json_schema and request.deferred_grammars:
            # It would expect a thought before the JSON. A structural tag is taken as it is.
            schema = f'{{"type":"json_schema","json_schema":{params.json_schema}}}'
            params.structural_tag = f'{{"type":"structural_tag","format":{schema}}}'
        return pb.GenerateRequest(
            request_id=request.request_id,
            tokenized=self.tokenized(request.prompt_ids),
            sampling_params=params,
            return_logprob=sampling.logprobs is not None,
            top_logprobs_num=sampling.logprobs or 0,
            logprob_start_len=-1,
            data_parallel_rank=request.rank,
            kv_bootstrap_info=request.room_fields,
            stream=request.stream,
        )

    def add_images(self, message: pb.GenerateRequest, request: EngineRequest, packer: Packer) -> None:
        message.mm_inputs.CopyFrom(tokenspeed_inputs(request.images, packer, pixels=request.pixels is not None))
        for index, room in enumerate(request.image_rooms):
            message.encode_bootstrap_info.items.add(item_index=index, **room.fields)

    async def encode(
        self, request_id: str, image: Image, room: Room, packer: Packer, metadata: Mapping[str, str]
    ) -> None:
        def pack() -> EncodeRequest:
            inputs, items = tokenspeed_inputs([image], packer, pixels=True), [{"bootstrap_room": room.number}]
            return EncodeRequest(request_id=request_id, mm_inputs=inputs, items=items)

        reply = await self.call_unary(_ENCODE, await asyncio.to_thread(pack), for_client=True, metadata=metadata)
        if not reply.accepted:
            raise EngineError("The encode worker did not accept an image", status=503)

    def abort_request(self, request_id: str) -> pb.AbortRequest:
        return pb.AbortRequest(request_id=request_id, reason="the router left")

    def read_failed_peers(self, error: RpcFailed) -> Collection[str]:
        # A worker that sends no such trailer, as Corral 0.1's, may have the addresses in its message.
        return _AUTHORITY.findall(error.trailers.get(FAILED_PEER_TRAILER, error.details[:2000]))

    def read_version(self, server_info: pb.GetServerInfoResponse) -> str:
        return server_info.tokenspeed_version

    def read_deferred_grammars(self, server_info: pb.GetServerInfoResponse) -> DeferredGrammars | None:
        return "json_schema" if launch_arguments(server_info).get("reasoning_parser") else None

    def read_handoff(self, server_info: pb.GetServerInfoResponse) -> Handoff:
        is_ours = server_info.tokenspeed_version.startswith(_OWN_VERSION_PREFIX)
        return replace(read_room_handoff(launch_arguments(server_info)), has_encoders=True, is_corral_worker=is_ours)

    def read_pixel_intake(
        self, model_info: pb.GetModelInfoResponse, server_info: pb.GetServerInfoResponse
    ) -> PixelIntake:
        namespace = self.quote(str(dict(server_info.scheduler_info).get("shm_namespace_id") or ""))
        return PixelIntake(pixel_dtype(model_info.multimodal_encoder_dtype, "bfloat16"), True, namespace or None)

    def chunk_reader(self, sampling: Sampling) -> Callable[[Any], Tokens]:
        read_whole, seen = super().chunk_reader(sampling), 0

        def read(chunk: pb.GenerateStreamChunk) -> Tokens:
            nonlocal seen
            tokens = read_whole(chunk)
            # Launched without --stream-output, it may send all the ids so far in each chunk.
            if 0 < seen < chunk.completion_tokens == len(tokens.ids):
                tokens.ids, tokens.logprobs = tokens.ids[seen:], tokens.logprobs[seen:]
            seen += len(tokens.ids)
            return tokens

        return read


def tokenspeed_inputs(images: Sequence[Image], packer: Packer, *, pixels: bool) -> pb.MultimodalInputs:
    """An item for each image."""
    inputs = pb.MultimodalInputs()
    for image in images:
        item = inputs.items.add(
            modality=common_pb2.IMAGE, content_hash=image.content_hash, placeholder_token_id=image.placeholder_token_id
        )
        for span in image.placeholders:
            item.placeholders.add(offset=span.offset, length=span.length)
        for name, tensor in grid_tensors([image]).items():
            packer.fill(item.model_specific_tensors[name], tensor)
        if pixels:
            packer.fill(item.encoder_input, packer.pixels([image]))
    return inputs
