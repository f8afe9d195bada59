import grpc
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2_grpc as rpc
from smg_grpc_proto.generated.tokenspeed_encoder_pb2 import EncodeResponse
from smg_grpc_proto.generated.tokenspeed_encoder_pb2_grpc import add_TokenSpeedEncoderServicer_to_server

from .base import PINGS_EVERY_10_SECS, VERSION, ScriptedEngine
from .script import Reading, constraint, fields, optional

#: The sampling kernel's bound, exclusive.
TOP_K_LIMIT = 128


class TokenSpeed(ScriptedEngine, rpc.TokenSpeedSchedulerServicer):
    kind, pb = "tokenspeed", pb
    ping_options = (*PINGS_EVERY_10_SECS, ("grpc.http2.max_ping_strikes", 0))
    dp_size = 4
    length_wins = True
    #: False leaves logprobs out without a word, as an engine launched without them does.
    logprobs_enabled = True
    #: False refuses a request for alternatives, as some releases do.
    top_logprobs_enabled = True
    #: True repeats all earlier tokens in each chunk, as an engine launched without streamed output does.
    cumulative = False

    version = VERSION
    shm_namespace = ""

    def add_service(self, server):
        self.encoded = []
        rpc.add_TokenSpeedSchedulerServicer_to_server(self, server)
        add_TokenSpeedEncoderServicer_to_server(self, server)

    def Encode(self, request, context):
        engine = self._handler(context)
        if engine is self:
            self.encoded.append(request)
        engine._admit(context, [(len(request.items) == len(request.mm_inputs.items) == 1, "one item at a time")])
        return EncodeResponse(accepted=True)

    def GetServerInfo(self, request, context):
        reply = pb.GetServerInfoResponse(tokenspeed_version=self.version, max_total_num_tokens=1000)
        reply.server_args.update({"device": "cuda:1", **self.launch})
        reply.scheduler_info["shm_namespace_id"] = self.shm_namespace
        if self.dp_size > 1:  # a single rank goes unreported
            reply.server_args["dp_size"] = self.dp_size
        return reply

    def Abort(self, request, context):
        def hits(reading, index):
            child_id = f"{reading.request_id}-n{index}" if reading.n > 1 else None
            return request.request_id in (reading.request_id, child_id)

        return pb.AbortResponse(success=self._abort(request.request_id, hits))

    def _room(self, request):
        return request.kv_bootstrap_info.bootstrap_room

    def _read(self, request):
        params = request.sampling_params
        top_k = optional(params, "top_k", -1)
        # With a reasoning parser, a schema holds only after a thought, and so not for a scripted answer.
        return Reading(
            request.request_id,
            request.tokenized.input_ids,
            request.stream,
            n=params.n or 1,
            max_tokens=optional(params, "max_new_tokens"),
            min_tokens=params.min_new_tokens,
            top_k=None if top_k == -1 else top_k,
            **{name: optional(params, name, 1.0) for name in ("temperature", "top_p", "repetition_penalty")},
            **fields(params, "min_p", "frequency_penalty", "presence_penalty", "logit_bias", "stop", "ignore_eos"),
            stop_token_ids=[] if params.ignore_eos else params.stop_token_ids,  # ignore_eos covers these too
            seed=optional(params, "sampling_seed"),
            logprobs=request.top_logprobs_num if request.return_logprob else None,
            constraint=None if params.json_schema and self.launch.get("reasoning_parser") else constraint(params),
            rank=optional(request, "data_parallel_rank"),
        )

    def _checks(self, request, reading):
        yield from super()._checks(request, reading)
        yield from reading.strict_checks()
        yield (reading.top_k or 0) < TOP_K_LIMIT, f"top_k must be below {TOP_K_LIMIT}"
        yield reading.repetition_penalty <= 2, "repetition_penalty is above 2"
        yield self.top_logprobs_enabled or not reading.logprobs, "alternatives are not supported"
        yield not request.return_logprob or request.logprob_start_len <= 0, "prompt logprobs are not supported"

    def _chunk(self, call, output):
        ids = self._ids(call, output)
        if not ids and output.start:  # only a choice's first chunk may be empty
            return None
        chunk = {"token_ids": ids, **self._shared(call, output, ids)}
        return pb.GenerateResponse(request_id=call.reading.request_id, chunk=chunk)

    def _complete(self, call, output):
        # Streamed, it repeats the last delta.
        ids = self._ids(call, output)
        complete = {"output_ids": ids, "finish_reason": output.finish, **output.matched_stop}
        complete |= self._shared(call, output, ids)
        return pb.GenerateResponse(request_id=call.reading.request_id, complete=complete)

    def _outputs(self, call):
        for output in super()._outputs(call):
            if output.finish == "abort":  # an error, not a finish reason
                call.context.abort(grpc.StatusCode.INTERNAL, "aborted")
            yield output

    def _ids(self, call, output):
        ids = output.ids if self.cumulative else output.delta
        # A matched stop token is counted, but not sent.
        trims = isinstance(output.matched, int) and not call.request.sampling_params.no_stop_trim
        return ids[:-1] if trims else ids

    def _shared(self, call, output, ids):
        logprobs = self._output_logprobs(ids, call.reading.logprobs) if self.logprobs_enabled else None
        if logprobs and not logprobs["top_logprobs"]:
            logprobs["top_logprobs"] = [{} for _ in ids]  # every token has a row, if only an empty one
        return {"index": output.index, "output_logprobs": logprobs, **self._counts(call, len(output.ids))}
