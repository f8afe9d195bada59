from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc as rpc

from .base import PINGS_EVERY_10_SECS, VERSION, ScriptedEngine
from .script import Reading, constraint, fields, optional


class Sglang(ScriptedEngine, rpc.SglangSchedulerServicer):
    kind, pb, add_service = "sglang", pb, rpc.add_SglangSchedulerServicer_to_server
    ping_options = PINGS_EVERY_10_SECS
    length_wins = True
    #: False refuses stop strings, as an engine launched without its tokenizer does.
    matches_stop_strings = False

    def GetServerInfo(self, request, context):
        reply = pb.GetServerInfoResponse(sglang_version=VERSION, server_type="grpc", max_total_num_tokens=1000)
        reply.server_args.update({"dp_size": self.dp_size, "tp_size": 1, "device": "cuda", **self.launch})
        return reply

    def Abort(self, request, context):
        def hits(reading, index):
            own_id = f"{reading.request_id}-{index}" if reading.n > 1 else reading.request_id
            return own_id.startswith(request.request_id)  # the scheduler matches by prefix

        self._abort(request.request_id, hits)
        return pb.AbortResponse(success=True)  # even for an unknown id

    def _room(self, request):
        return request.disaggregated_params.bootstrap_room

    def _read(self, request):
        params = request.sampling_params
        # The servicer never reads data_parallel_rank.
        return Reading(
            request.request_id,
            request.tokenized.input_ids,
            request.stream,
            n=params.n or 1,
            max_tokens=optional(params, "max_new_tokens"),
            min_tokens=params.min_new_tokens,
            # Unset scalars are zeros. Only recent servicers make a zero top_p, top_k or repetition_penalty neutral.
            top_k=None if params.top_k == -1 else params.top_k,
            **fields(params, "temperature", "top_p", "min_p", "logit_bias", "stop", "ignore_eos"),
            **fields(params, "frequency_penalty", "presence_penalty", "repetition_penalty"),
            stop_token_ids=[] if params.ignore_eos else params.stop_token_ids,  # ignore_eos covers these too
            logprobs=request.top_logprobs_num if request.return_logprob else None,
            prompt_logprobs=request.return_logprob and request.logprob_start_len >= 0,  # so unset means yes
            constraint=constraint(params),
        )

    def _checks(self, request, reading):
        yield from super()._checks(request, reading)
        yield from reading.strict_checks()
        yield reading.repetition_penalty <= 2, "repetition_penalty is above 2"
        yield len(reading.input_ids) < (self.max_input_length or self.context_length), "the prompt is too long"
        yield self.matches_stop_strings or not reading.stop, "stop strings need a tokenizer"

    def _chunk(self, call, output):
        chunk = {"token_ids": output.delta, **self._shared(call, output)}
        return pb.GenerateResponse(request_id=call.reading.request_id, chunk=chunk)

    def _complete(self, call, output):
        # Streamed, it repeats the last delta.
        complete = {"output_ids": output.delta, "finish_reason": output.finish, **output.matched_stop}
        return pb.GenerateResponse(request_id=call.reading.request_id, complete=complete | self._shared(call, output))

    def _shared(self, call, output):
        reading = call.reading
        scored = (
            reading.input_ids[call.request.logprob_start_len :]
            if reading.prompt_logprobs and self.role != "decode"
            else []
        )
        return {
            "index": output.index if reading.stream else 0,  # unstreamed choices are not numbered
            "output_logprobs": self._output_logprobs(output.delta, reading.logprobs),
            "input_logprobs": self._input_logprobs(scored, reading.logprobs) if scored and not output.start else None,
            **self._counts(call, len(output.ids)),
        }
