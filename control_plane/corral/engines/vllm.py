"""vLLM: its OpenAI server, and its gRPC server."""

import re
from typing import ClassVar

from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from corral.domain.workers import Handoff, PixelIntake
from corral.engines.base import EngineInfo, positive_int
from corral.engines.generation import Generation
from corral.engines.grpc import GrpcEngine
from corral.engines.grpc_fields import common_fields, constraint_field, pixel_dtype, seed_in
from corral.engines.http import HttpEngine, TokenRoutes
from corral.engines.media import Packer, vllm_inputs


class VllmHttp(HttpEngine):
    owners = ("vllm",)
    gauges = ("vllm:kv_cache_usage_perc", "vllm:num_requests_running", "vllm:num_requests_waiting")
    flush_path = "/reset_prefix_cache"
    token_routes: ClassVar = TokenRoutes("", "prompt", "add_special_tokens", "prompt")
    takes_template_variables = True

    async def describe(self) -> EngineInfo:
        return EngineInfo(await self.describe_models(), await self.version(), handoff=Handoff("parameters"))

    async def count_cache_tokens(self, metrics: bytes) -> int | None:
        configs = re.findall(rb"^vllm:cache_config_info\{(.*)\}", metrics, re.MULTILINE)
        numbers = [dict(re.findall(rb'(\w{1,40})="(\d{1,10})"', labels)) for labels in configs]
        return positive_int(sum(int(n.get(b"block_size", 0)) * int(n.get(b"num_gpu_blocks", 0)) for n in numbers))

    async def version(self) -> str | None:
        version = (await self.get_object("/version")).get("version")
        return self.quote(version) if isinstance(version, str) else None


class VllmGrpc(GrpcEngine):
    title = "vLLM"
    messages = pb
    stub_class = VllmEngineStub

    async def count_ranks(self) -> int | None:
        return positive_int((await self.server_info()).data_parallel_size)

    def generate_request(self, generation: Generation) -> pb.GenerateRequest:
        sampling = generation.sampling
        params = pb.SamplingParams(
            n=1,
            max_tokens=generation.max_tokens,
            min_tokens=sampling.min_tokens,
            top_k=sampling.top_k,
            seed=seed_in(31, sampling),
            logit_bias=sampling.logit_bias,
            stop_token_ids=sampling.stop_token_ids,
            ignore_eos=sampling.ignore_eos,
            skip_special_tokens=True,
            spaces_between_special_tokens=True,
            logprobs=sampling.logprobs,
            prompt_logprobs=sampling.logprobs if sampling.prompt_logprobs else None,
            grammar_from_first_token=sampling.constraint is not None,
            **common_fields(sampling),
            **constraint_field(sampling, "grammar"),
        )
        return pb.GenerateRequest(
            request_id=generation.request_id,
            tokenized=self.tokenized(generation.prompt_ids),
            sampling_params=params,
            data_parallel_rank=generation.rank,
            kv_transfer_params_json=generation.transfer,
            stream=generation.stream,
        )

    def add_images(self, request: pb.GenerateRequest, generation: Generation, packer: Packer) -> None:
        request.mm_inputs.CopyFrom(vllm_inputs(generation.images, packer, pixels=generation.pixels is not None))

    def read_handoff(self, server_info: pb.GetServerInfoResponse) -> Handoff:
        connector, engine_id = self.quote(server_info.kv_connector), self.quote(server_info.kv_engine_id)
        return Handoff("parameters", connector or None, engine_id=engine_id or None)

    def read_pixel_intake(
        self, model_info: pb.GetModelInfoResponse, server_info: pb.GetServerInfoResponse
    ) -> PixelIntake:
        is_raw = server_info.mm_device_do_normalize
        dtype = "uint8" if is_raw else pixel_dtype(server_info.multimodal_encoder_dtype, "float32")
        return PixelIntake(dtype, True, self.quote(server_info.shm_namespace_id) or None)

    def abort_request(self, request_id: str) -> pb.AbortRequest:
        return pb.AbortRequest(request_ids=[request_id])
