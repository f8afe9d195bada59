"""vLLM: its OpenAI server, and its gRPC server."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import msgspec
from msgspec import UNSET
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from corral.domain.engine_errors import Unsupported
from corral.domain.engine_reports import EngineInfo
from corral.domain.images import Image
from corral.domain.workers import DeferredGrammars, Handoff, PixelIntake
from corral.engines.fields import common_fields, constraint_field, pixel_dtype, positive_int, seed_in
from corral.engines.grpc import GrpcEngine
from corral.engines.http import HttpEngine, TokenRoutes, read_samples, whole_number
from corral.engines.inference import EngineRequest, KvTransfer
from corral.engines.media.packer import Packer, Tensor, grid_tensors

# A prefill worker must stop at one token, by length, and respond in one piece.
_ONE_TOKEN = {"max_tokens": 1, "max_completion_tokens": 1, "stream": False, "ignore_eos": True}
_ONE_RESPONSES_TOKEN = {"max_output_tokens": 1, "stream": False}
_DROPPED = dict.fromkeys(("stream_options", "min_tokens", "stop", "stop_token_ids"), UNSET)
# The default of its --max-logprobs.
_MAX_LOGPROBS = 20
# A reasoning parser that takes every prompt for one whose thought has ended.
_HARMONY_PARSER = "openai_gptoss"


class VllmHttp(HttpEngine):
    name = "vllm"
    owners = ("vllm",)
    gauges = ("vllm:kv_cache_usage_perc", "vllm:num_requests_running", "vllm:num_requests_waiting")
    counters = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")
    batches_in_chunks = True
    flush_path = "/reset_prefix_cache"
    token_routes: ClassVar = TokenRoutes("", "prompt", "add_special_tokens", "prompt")
    takes_template_variables = True
    early_usage_fields: ClassVar = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}

    def prefill_fields(self, path: str, transfer: KvTransfer) -> dict[str, Any]:
        limits = _ONE_RESPONSES_TOKEN if path == "/v1/responses" else _ONE_TOKEN
        return {**limits, **_DROPPED, "kv_transfer_params": transfer.parameters}

    def decode_fields(self, transfer: KvTransfer, rank: int | None) -> dict[str, Any]:
        return {} if transfer.parameters is None else {"kv_transfer_params": transfer.parameters}

    async def describe(self) -> EngineInfo:
        return EngineInfo(await self.describe_models(), await self.version(), handoff=Handoff("parameters"))

    async def count_cache_tokens(self, metrics: bytes) -> int | None:
        configs = [sample.labels for sample in read_samples(metrics, "vllm:cache_config_info")]
        factors = [(config.get("block_size", ""), config.get("num_gpu_blocks", "")) for config in configs]
        return positive_int(sum(whole_number(size) * whole_number(blocks) for size, blocks in factors))

    async def version(self) -> str | None:
        version = (await self.get_object("/version")).get("version")
        return self.quote(version) if isinstance(version, str) else None


class VllmGrpc(GrpcEngine):
    name = "vllm"
    title = "vLLM"
    messages = pb
    stub_class = VllmEngineStub

    async def count_ranks(self) -> int | None:
        return positive_int((await self.server_info()).data_parallel_size)

    async def version(self, server_info: pb.GetServerInfoResponse) -> str:
        with suppress(Unsupported):
            return str((await self.ask("GetLoads", optional="report its load")).version)
        return ""

    def read_deferred_grammars(self, server_info: pb.GetServerInfoResponse) -> DeferredGrammars | None:
        # `grammar_from_first_token` is meant to override this, but the Python servicer does not read it.
        defers = server_info.constrained_decoding_start == "after_reasoning"
        return "all" if defers and server_info.engine_reasoning_parser != _HARMONY_PARSER else None

    def generate_request(self, request: EngineRequest) -> pb.GenerateRequest:
        sampling, parameters = request.sampling, request.transfer.parameters
        # The servicer lists the chosen token first and counts it, even if it is not among the likeliest.
        logprobs = sampling.logprobs and min(sampling.logprobs + 1, _MAX_LOGPROBS)
        # A negative seed that fits goes as it is, to give the same text as over HTTP.
        is_small = sampling.seed is not None and -(2**31) <= sampling.seed < -1
        params = pb.SamplingParams(
            n=1,
            max_tokens=request.max_tokens,
            min_tokens=sampling.min_tokens,
            top_k=sampling.top_k,
            seed=sampling.seed if is_small else seed_in(31, sampling),
            logit_bias=sampling.logit_bias,
            stop_token_ids=sampling.stop_token_ids,
            ignore_eos=sampling.ignore_eos,
            skip_special_tokens=True,
            spaces_between_special_tokens=True,
            logprobs=logprobs,
            prompt_logprobs=logprobs if sampling.prompt_logprobs else None,
            grammar_from_first_token=sampling.constraint is not None,
            **common_fields(sampling),
            **constraint_field(sampling, "grammar"),
        )
        return pb.GenerateRequest(
            request_id=request.request_id,
            tokenized=self.tokenized(request.prompt_ids),
            sampling_params=params,
            data_parallel_rank=request.rank,
            kv_transfer_params_json=msgspec.json.encode(parameters).decode() if parameters else None,
            stream=request.stream,
        )

    def prefill_request(self, request: EngineRequest) -> EngineRequest:
        sampling = replace(
            request.sampling,
            min_tokens=0,
            stop_token_ids=(),
            ignore_eos=True,
            constraint=None,
            logprobs=None,
            prompt_logprobs=False,
        )
        return replace(request, sampling=sampling, max_tokens=1, stream=False)

    def add_images(self, message: pb.GenerateRequest, request: EngineRequest, packer: Packer) -> None:
        message.mm_inputs.CopyFrom(vllm_inputs(request.images, packer, pixels=request.pixels is not None))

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


def vllm_inputs(images: Sequence[Image], packer: Packer, *, pixels: bool) -> pb.MultimodalInputs:
    """All images in one tensor, with the keys by which vLLM cuts it up again."""
    inputs = pb.MultimodalInputs(
        modality=common_pb2.IMAGE,
        im_token_id=images[0].placeholder_token_id,
        mm_hashes=[image.content_hash.hex() for image in images],
    )
    for image in images:
        # vLLM counts one image a range, and finds the placeholders in it by their token.
        first, last = image.placeholders[0], image.placeholders[-1]
        inputs.mm_placeholders.add(offset=first.offset, length=last.offset + last.length - first.offset)
    tensors = grid_tensors(images)
    if tensors:
        inputs.batched_keys.extend(tensors)
        inputs.keep_on_cpu_keys.append("image_grid_thw")
        if pixels:
            inputs.flat_keys["pixel_values"] = "patches_per_image"
    elif pixels:
        counts = [image.pixels.shape[0] for image in images]
        tensors["num_patches"] = Tensor.of_integers(counts, len(images))
        # Every tile is full, but vLLM's Idefics3 insists on the mask.
        tensors["pixel_attention_mask"] = Tensor.of_ones(sum(counts), *images[0].pixels.shape[2:])
        inputs.batched_keys.append("num_patches")
        inputs.flat_keys.update(pixel_values="num_patches", pixel_attention_mask="num_patches")
    for name, tensor in tensors.items():
        packer.fill(inputs.model_specific_tensors[name], tensor)
    if pixels:
        packer.fill(inputs.pixel_values, packer.pixels(images))
    return inputs
