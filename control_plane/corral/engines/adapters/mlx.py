"""MLX's gRPC server, for Apple silicon."""

from smg_grpc_proto.generated import mlx_engine_pb2 as pb
from smg_grpc_proto.generated.mlx_engine_pb2_grpc import MlxEngineStub

from corral.engines.fields import common_fields, seed_in
from corral.engines.grpc import GrpcEngine
from corral.engines.inference import EngineRequest


class MlxGrpc(GrpcEngine):
    name = "mlx"
    title = "MLX"
    messages = pb
    stub_class = MlxEngineStub
    lacks = ("min_tokens", "constraint", "prompt_logprobs", "allowed_tokens")

    def generate_request(self, request: EngineRequest) -> pb.GenerateRequest:
        sampling = request.sampling
        params = pb.SamplingParams(
            max_tokens=request.max_tokens,
            top_k=sampling.top_k,
            seed=seed_in(31, sampling),
            logit_bias=sampling.logit_bias,
            stop_token_ids=sampling.stop_token_ids,
            ignore_eos=sampling.ignore_eos,
            # 0 would turn them off.
            logprobs=None if sampling.logprobs is None else max(sampling.logprobs, 1),
            **common_fields(sampling),
        )
        return pb.GenerateRequest(
            request_id=request.request_id,
            tokenized=self.tokenized(request.prompt_ids),
            sampling_params=params,
            stream=True,
        )

    def abort_request(self, request_id: str) -> pb.AbortRequest:
        return pb.AbortRequest(request_ids=[request_id])

    def read_matched_stop(self, complete: pb.GenerateComplete) -> int | None:
        return complete.matched_stop_token_id if complete.HasField("matched_stop_token_id") else None
