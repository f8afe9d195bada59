from smg_grpc_proto.generated import mlx_engine_pb2 as pb
from smg_grpc_proto.generated import mlx_engine_pb2_grpc as rpc

from .base import PINGS_EVERY_10_SECS, ScriptedEngine
from .script import Reading, fields, optional


class Mlx(ScriptedEngine, rpc.MlxEngineServicer):
    kind, pb, add_service = "mlx", pb, rpc.add_MlxEngineServicer_to_server
    ping_options = PINGS_EVERY_10_SECS

    def GetModelInfo(self, request, context):
        reply = super().GetModelInfo(request, context)
        reply.model_path = self.model  # it has no name but its path
        return reply

    def GetServerInfo(self, request, context):
        return pb.GetServerInfoResponse(server_type="mlx-grpc", active_requests=self.running)

    def Abort(self, request, context):
        for request_id in request.request_ids:
            self._abort(request_id)
        return pb.AbortResponse()

    def _read(self, request):
        params = request.sampling_params
        return Reading(
            request.request_id,
            request.tokenized.input_ids,
            request.stream,
            max_tokens=optional(params, "max_tokens"),
            temperature=optional(params, "temperature", 1.0),
            # Zeros are neutral.
            top_p=params.top_p or 1.0,
            top_k=params.top_k or None,
            repetition_penalty=params.repetition_penalty or 1.0,
            **fields(params, "min_p", "frequency_penalty", "presence_penalty", "logit_bias"),
            **fields(params, "stop_token_ids", "ignore_eos"),
            seed=optional(params, "seed"),
            logprobs=params.logprobs if params.logprobs > 0 else None,  # no alternatives, no logprobs
        )

    def _checks(self, request, reading):
        yield request.HasField("tokenized"), "the prompt must be tokenized"  # nothing else is checked

    def _limit(self, reading):
        return max(reading.max_tokens, 1)  # the context does not bound it

    def _counts(self, call, completion_tokens):
        return super()._counts(call, completion_tokens) | {"cached_tokens": 0}  # there is no prefix cache

    def _chunk(self, call, output):
        if output.finish == "abort":
            return None
        logprobs = self._output_logprobs(output.delta, call.reading.logprobs)
        chunk = {"token_ids": output.delta, "output_logprobs": logprobs}
        return pb.GenerateResponse(chunk=chunk | self._counts(call, len(output.ids)))

    def _complete(self, call, output):
        if output.finish == "abort":  # the stream just ends
            return None
        ids = [] if call.reading.stream else output.ids
        complete = {
            "output_ids": ids,
            "finish_reason": output.finish,
            "matched_stop_token_id": output.matched,
            "output_logprobs": self._output_logprobs(ids, call.reading.logprobs),
        }
        return pb.GenerateResponse(complete=complete | self._counts(call, len(output.ids)))
