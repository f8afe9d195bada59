"""The TokenSpeed scheduler protocol, which Corral's own worker also speaks."""

from collections.abc import Callable
from typing import Any

from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2_grpc import TokenSpeedSchedulerStub

from corral.engines.generation import Generation, Sampling, Tokens
from corral.engines.grpc import GrpcEngine, common_fields, constraint_field, seed_in


class TokenSpeedGrpc(GrpcEngine):
    title = "TokenSpeed"
    messages = pb
    stub_class = TokenSpeedSchedulerStub
    lacks = ("prompt_logprobs",)

    def generate_request(self, generation: Generation) -> pb.GenerateRequest:
        sampling = generation.sampling
        params = pb.SamplingParams(
            n=1,
            max_new_tokens=generation.max_tokens,
            min_new_tokens=sampling.min_tokens,
            top_k=sampling.top_k or -1,
            sampling_seed=seed_in(64, sampling),
            logit_bias={str(token): bias for token, bias in sampling.logit_bias.items()},
            stop_token_ids=sampling.stop_token_ids,
            ignore_eos=sampling.ignore_eos,
            skip_special_tokens=True,
            spaces_between_special_tokens=True,
            # Like the other engines, it then sends the token that stopped it.
            no_stop_trim=True,
            **common_fields(sampling),
            **constraint_field(sampling, "ebnf_grammar"),
        )
        return pb.GenerateRequest(
            request_id=generation.request_id,
            tokenized=self.tokenized(generation.prompt_ids),
            sampling_params=params,
            return_logprob=sampling.logprobs is not None,
            top_logprobs_num=sampling.logprobs or 0,
            logprob_start_len=-1,
            data_parallel_rank=generation.rank,
            stream=True,
        )

    def abort_request(self, request_id: str) -> pb.AbortRequest:
        return pb.AbortRequest(request_id=request_id, reason="the router left")

    def read_version(self, server_info: pb.GetServerInfoResponse) -> str:
        return server_info.tokenspeed_version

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
