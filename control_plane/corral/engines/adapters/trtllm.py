"""TensorRT-LLM's gRPC server."""

from collections.abc import Callable
from typing import Any

from smg_grpc_proto.generated import trtllm_service_pb2 as pb
from smg_grpc_proto.generated.trtllm_service_pb2_grpc import TrtllmServiceStub

from corral.domain.engine_errors import EngineError, Unsupported
from corral.domain.workers import EngineModel
from corral.engines.fields import common_fields, positive_int, seed_in
from corral.engines.grpc import GrpcEngine
from corral.engines.inference import EngineRequest, Logprob, Sampling, Tokens
from corral.engines.media.packer import Packer

# It needs a limit, and may not have told its context length.
_FALLBACK_MAX_TOKENS = 2048
_GUIDES = {
    "json_schema": pb.GuidedDecodingParams.GUIDE_TYPE_JSON_SCHEMA,
    "regex": pb.GuidedDecodingParams.GUIDE_TYPE_REGEX,
    "ebnf": pb.GuidedDecodingParams.GUIDE_TYPE_EBNF_GRAMMAR,
    "structural_tag": pb.GuidedDecodingParams.GUIDE_TYPE_STRUCTURAL_TAG,
}


class TrtllmGrpc(GrpcEngine):
    name = "trtllm"
    title = "TensorRT-LLM"
    messages = pb
    stub_class = TrtllmServiceStub
    # It has a field for a prompt's logprobs, but gives each token the value of the next.
    lacks = ("prompt_logprobs", "allowed_tokens")

    async def check_health(self) -> None:
        status = (await self.ask("HealthCheck")).status
        if status.lower() != "ok":
            raise EngineError(self.quote(status) or "it reports that it is unhealthy", status=503)

    def read_model(self, info: pb.GetModelInfoResponse) -> EngineModel:
        name = self.quote(info.model_id)
        return EngineModel(
            name,
            context_length=positive_int(info.max_seq_len),
            tokenizer_path=name or None,
            vocab_size=positive_int(info.vocab_size),
        )

    def read_version(self, server_info: pb.GetServerInfoResponse) -> str:
        return server_info.version

    def tokenized(self, ids: list[int]) -> pb.TokenizedInput:
        return pb.TokenizedInput(input_token_ids=ids)

    def generate_request(self, request: EngineRequest) -> pb.GenerateRequest:
        sampling, constraint = request.sampling, request.sampling.constraint
        config = pb.SamplingConfig(
            beam_width=1,
            num_return_sequences=1,
            top_k=sampling.top_k,
            seed=seed_in(64, sampling),
            min_tokens=sampling.min_tokens or None,
            **common_fields(sampling),
        )
        guide = (
            pb.GuidedDecodingParams(guide_type=_GUIDES[constraint.kind], guide=constraint.text) if constraint else None
        )
        return pb.GenerateRequest(
            request_id=request.request_id,
            tokenized=self.tokenized(request.prompt_ids),
            sampling_config=config,
            output_config=pb.OutputConfig(logprobs=sampling.logprobs, exclude_input_from_output=True),
            max_tokens=request.max_tokens or _FALLBACK_MAX_TOKENS,
            guided_decoding=guide,
            embedding_bias=_dense_bias(sampling.logit_bias, request.vocab_size or 0),
            stop_token_ids=sampling.stop_token_ids,
            ignore_eos=sampling.ignore_eos,
            include_stop_token_in_output=True,
            streaming=True,
        )

    def add_images(self, message: pb.GenerateRequest, request: EngineRequest, packer: Packer) -> None:
        """It preprocesses the files, and expands their placeholders, by itself."""
        message.tokenized.input_token_ids[:] = request.unexpanded_ids
        message.multimodal_input.image_data.extend(image.file for image in request.images)

    def abort_request(self, request_id: str) -> pb.AbortRequest:
        return pb.AbortRequest(request_id=request_id)

    def chunk_reader(self, sampling: Sampling) -> Callable[[Any], Tokens]:
        return _read_chunk


def _read_chunk(chunk: pb.GenerateStreamChunk) -> Tokens:
    logprobs = [
        Logprob(entry.token_id, entry.logprob, [(other.token_id, other.logprob) for other in entry.top_logprobs])
        for entry in chunk.logprobs
    ]
    return Tokens(list(chunk.token_ids), chunk.cached_tokens, logprobs)


def _dense_bias(bias: dict[int, float], vocab_size: int) -> list[float]:
    if not bias:
        return []
    if max(bias) >= vocab_size:
        raise Unsupported(f"TensorRT-LLM can bias only the {vocab_size} tokens that it reports", param="logit_bias")
    dense = [0.0] * vocab_size
    for token, value in bias.items():
        dense[token] = value
    return dense
