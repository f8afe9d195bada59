import json

import grpc
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import vllm_engine_pb2_grpc as rpc

from .base import ScriptedEngine
from .script import Reading, constraint, fields, logprob, optional

MAX_LOGPROBS = 20


class Vllm(ScriptedEngine, rpc.VllmEngineServicer):
    kind, pb, add_service = "vllm", pb, rpc.add_VllmEngineServicer_to_server
    reasoning_parser = ""

    def GetServerInfo(self, request, context):
        """Only GetLoads tells the version."""
        return pb.GetServerInfoResponse(
            data_parallel_size=self.dp_size,
            engine_reasoning_parser=self.reasoning_parser,
            constrained_decoding_start="after_reasoning" if self.reasoning_parser else "first_token",
            **self.launch,
        )

    def FlushCache(self, request, context):
        reply = super().FlushCache(request, context)
        if not reply.success and request.timeout_s:  # it would retry until the time is up
            context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, reply.message)
        return reply

    def Abort(self, request, context):
        for request_id in request.request_ids:
            self._abort(request_id)
        return pb.AbortResponse()

    def _read(self, request):
        params = request.sampling_params
        return Reading(
            request.request_id,
            self._encode(request.text) if request.HasField("text") else request.tokenized.input_ids,
            request.stream,
            n=params.n or 1,
            max_tokens=optional(params, "max_tokens"),
            temperature=optional(params, "temperature", 1.0),
            # Zeros are neutral.
            top_p=params.top_p or 1.0,
            top_k=params.top_k or None,
            repetition_penalty=params.repetition_penalty or 1.0,
            **fields(params, "min_tokens", "min_p", "frequency_penalty", "presence_penalty", "logit_bias"),
            **fields(params, "stop", "stop_token_ids", "ignore_eos"),
            seed=optional(params, "seed"),
            logprobs=optional(params, "logprobs"),
            prompt_logprobs=params.HasField("prompt_logprobs"),
            constraint=None if self._awaits_thought(request.tokenized.input_ids) else _constraint(params),
            rank=optional(request, "data_parallel_rank"),
        )

    def _awaits_thought(self, ids):
        """Whether the reasoning parser holds a grammar back, whatever `grammar_from_first_token` says."""
        if self.reasoning_parser in ("", "openai_gptoss"):
            return False
        marks = {self.tokenizer.token_to_id(text): text for text in ("<think>", "</think>", "<|im_start|>")}
        return next((marks[token] for token in reversed(ids) if token in marks), None) != "</think>"

    def _alternatives(self, token, count):
        """The chosen token comes first, and is one of the count."""
        return list(dict([(token, logprob(token)), *super()._alternatives(token, count)]).items())[:count]

    def _checks(self, request, reading):
        yield from super()._checks(request, reading)
        yield from reading.strict_checks()
        yield reading.temperature <= 2, "temperature is above 2"
        yield all(token < self.vocab_size for token in reading.stop_token_ids), "a stop token is unknown"
        yield reading.max_tokens > 0, "max_tokens is zero"
        yield reading.n == 1 or reading.temperature > 0, "greedy sampling gives only one choice"
        yield all(reading.stop), "a stop string is empty"
        for count in (request.sampling_params.logprobs, request.sampling_params.prompt_logprobs):
            yield 0 <= count <= MAX_LOGPROBS, "too many logprobs"

    def _chunk(self, call, output):
        return pb.GenerateResponse(chunk={"token_ids": output.delta, **self._shared(call, output)})

    def _complete(self, call, output):
        # Streamed, it repeats the last delta. EOS is not reported as a match.
        matched = {} if output.matched == self.eos and not call.reading.ignore_eos else output.matched_stop
        complete = {"output_ids": output.delta, "finish_reason": output.finish, **matched}
        if self.role == "prefill" and self.launch.get("kv_connector") == "NixlConnector":
            complete["kv_transfer_params_json"] = json.dumps({"remote_request_id": call.reading.request_id})
        return pb.GenerateResponse(complete=complete | self._shared(call, output))

    def _shared(self, call, output):
        reading, count = call.reading, call.request.sampling_params.prompt_logprobs
        scores_prompt = reading.prompt_logprobs and not output.start
        return {
            "index": output.index,
            "output_logprobs": self._output_logprobs(output.delta, reading.logprobs),
            "input_logprobs": self._input_logprobs(reading.input_ids, count) if scores_prompt else None,
            **self._counts(call, len(output.delta)),  # never a running total
        }


def _constraint(params):
    if params.HasField("json_object"):
        return "json_object", ""
    if params.HasField("choice"):
        return "choice", json.dumps(list(params.choice.choices))
    return constraint(params)
