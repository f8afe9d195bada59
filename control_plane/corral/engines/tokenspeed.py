"""The TokenSpeed scheduler protocol, which Corral's own worker also speaks."""

from collections.abc import AsyncGenerator
from typing import Any

from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2_grpc import TokenSpeedSchedulerStub

from corral.domain.workers import Endpoint, EngineModel
from corral.engines.base import (
    EngineError,
    EngineInfo,
    Finish,
    Generation,
    Sampling,
    Tokens,
    TransportError,
    Vitals,
    positive_int,
)
from corral.engines.grpc import GrpcEngine, collect_archive, parse_sampling_defaults


class TokenSpeedGrpc(GrpcEngine):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._stub = TokenSpeedSchedulerStub(self.channel)

    async def check_health(self) -> None:
        with self.rpc_errors():
            reply = await self._stub.HealthCheck(pb.HealthCheckRequest(), metadata=self.metadata)
        if not reply.healthy:
            raise EngineError(self.quote(reply.message) or "it reports that it is unhealthy", status=503)

    async def describe(self) -> EngineInfo:
        with self.rpc_errors():
            info = await self._stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=self.metadata)
        model = EngineModel(
            id=self.quote(info.served_model_name or info.model_path),
            context_length=positive_int(info.max_context_length),
            tokenizer_path=(info.tokenizer_path or info.model_path).replace("\0", "") or None,
            sampling_defaults=parse_sampling_defaults(info.default_sampling_params_json),
        )
        version = self.quote((await self._server_info()).tokenspeed_version)
        return EngineInfo((model,) if model.id else (), version or None)

    async def count_ranks(self) -> int | None:
        arguments = (await self._server_info()).server_args.fields
        return positive_int(arguments["dp_size"].number_value) if "dp_size" in arguments else None

    async def read_vitals(self) -> Vitals:
        arguments = (await self._server_info()).server_args.fields
        with self.rpc_errors():
            ranks = (await self._stub.GetLoads(pb.GetLoadsRequest(), metadata=self.metadata)).loads
        capacity = sum(rank.max_total_num_tokens for rank in ranks)
        return Vitals(
            device=self.quote(arguments["device"].string_value) if "device" in arguments else None,
            kv_usage=sum(rank.num_used_tokens for rank in ranks) / capacity if capacity else None,
            kv_tokens=capacity or None,
            running=sum(rank.num_running_reqs for rank in ranks),
            waiting=sum(rank.num_waiting_reqs for rank in ranks),
        )

    async def fetch_tokenizer(self) -> bytes:
        call = self._stub.GetTokenizer(common_pb2.GetTokenizerRequest(), metadata=self.metadata)
        try:
            with self.rpc_errors():
                return await collect_archive(call)
        finally:
            call.cancel()

    async def generate(self, generation: Generation) -> AsyncGenerator[Tokens | Finish]:
        request = pb.GenerateRequest(
            request_id=generation.request_id,
            tokenized=pb.TokenizedInput(input_ids=generation.prompt_ids),
            sampling_params=_sampling_params(generation.sampling),
            logprob_start_len=-1,
            # Always, so that a stop string can end the work early.
            stream=True,
        )
        call = self._stub.Generate(request, metadata=self.metadata)
        finish = None
        try:
            with self.rpc_errors(for_client=True):
                async for response in call:
                    # Complete repeats the last chunk's ids, so tokens come from chunks alone.
                    if response.HasField("complete"):
                        finish = _finish(response.complete)
                    elif response.chunk.token_ids:
                        yield Tokens(list(response.chunk.token_ids))
        finally:
            call.cancel()
            if finish is None:
                abort = pb.AbortRequest(request_id=generation.request_id, reason="the router left")
                self.abort_in_background(self._stub.Abort(abort, metadata=self.metadata))
        if finish is None:
            raise TransportError("it closed the stream before its end")
        yield finish

    async def _server_info(self) -> Any:
        try:
            with self.rpc_errors():
                return await self._stub.GetServerInfo(pb.GetServerInfoRequest(), metadata=self.metadata)
        except EngineError as error:
            if error.status != 501:
                raise
            return pb.GetServerInfoResponse()


def _sampling_params(sampling: Sampling) -> pb.SamplingParams:
    return pb.SamplingParams(
        n=1,
        max_new_tokens=sampling.max_tokens,
        min_new_tokens=sampling.min_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=-1 if sampling.top_k == 0 else sampling.top_k,
        min_p=sampling.min_p,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        repetition_penalty=sampling.repetition_penalty,
        sampling_seed=None if sampling.seed is None else sampling.seed % 2**64,
        logit_bias={str(token): bias for token, bias in sampling.logit_bias.items()},
        stop_token_ids=sampling.stop_token_ids,
        ignore_eos=sampling.ignore_eos,
        skip_special_tokens=True,
        spaces_between_special_tokens=True,
    )


def _finish(complete: pb.GenerateComplete) -> Finish:
    if complete.finish_reason not in ("stop", "length"):
        raise EngineError(f"it ended the request with the reason {complete.finish_reason[:40]!r}")
    matched = complete.WhichOneof("matched_stop")
    return Finish(complete.finish_reason, complete.completion_tokens, matched and getattr(complete, matched))
