import grpc
from smg_grpc_proto.generated import trtllm_service_pb2 as pb
from smg_grpc_proto.generated import trtllm_service_pb2_grpc as rpc

from .base import VERSION, ScriptedEngine
from .script import Reading, fields, logprob, optional

GUIDES = {
    pb.GuidedDecodingParams.GUIDE_TYPE_JSON: "json_object",
    pb.GuidedDecodingParams.GUIDE_TYPE_JSON_SCHEMA: "json_schema",
    pb.GuidedDecodingParams.GUIDE_TYPE_REGEX: "regex",
    pb.GuidedDecodingParams.GUIDE_TYPE_EBNF_GRAMMAR: "ebnf",
    pb.GuidedDecodingParams.GUIDE_TYPE_STRUCTURAL_TAG: "structural_tag",
}


class Trtllm(ScriptedEngine, rpc.TrtllmServiceServicer):
    kind, pb, add_service = "trtllm", pb, rpc.add_TrtllmServiceServicer_to_server
    completes_together = True
    # The real servicer lacks GetTokenizer, which `serves_tokenizer = False` imitates.
    no_tokenizer_code = grpc.StatusCode.UNIMPLEMENTED

    def HealthCheck(self, request, context):
        self._authorize(context)
        return pb.HealthCheckResponse(status="OK" if self.healthy else "still warming up")

    def GetModelInfo(self, request, context):
        self._authorize(context)
        lengths = {"max_input_len": self.context_length, "max_seq_len": self.context_length}
        return pb.GetModelInfoResponse(model_id=self.model, vocab_size=self._base_vocab_size(), **lengths)

    def GetServerInfo(self, request, context):
        sizes = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "context_parallel_size": 1, "world_size": 1}
        return pb.GetServerInfoResponse(version=VERSION, backend="tensorrt-llm", **sizes)

    def Embed(self, request, context):
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "there are no embeddings")

    def Abort(self, request, context):
        return pb.AbortResponse(success=self._abort(request.request_id))

    def _base_vocab_size(self):
        return self.tokenizer.get_vocab_size(with_added_tokens=False)

    def _read(self, request):
        config = request.sampling_config
        return Reading(
            request.request_id,
            request.tokenized.input_token_ids,
            request.streaming,
            n=config.num_return_sequences or 1,
            max_tokens=request.max_tokens,
            top_k=config.top_k or None,
            **{name: optional(config, name, 1.0) for name in ("temperature", "top_p", "repetition_penalty")},
            **fields(config, "min_tokens", "min_p", "frequency_penalty", "presence_penalty"),
            seed=optional(config, "seed"),
            logit_bias={token: bias for token, bias in enumerate(request.embedding_bias) if bias},
            ignore_eos=request.ignore_eos,
            **({} if request.ignore_eos else fields(request, "stop", "stop_token_ids")),  # it turns off every stop
            logprobs=optional(request.output_config, "logprobs"),
            prompt_logprobs=request.output_config.HasField("prompt_logprobs"),
            constraint=_constraint(request.guided_decoding),
        )

    def _checks(self, request, reading):
        yield from super()._checks(request, reading)
        yield reading.max_tokens > 0, "max_tokens is required"
        greedy = reading.temperature == 0 or reading.top_p == 0 or reading.top_k == 1
        yield reading.n == 1 or not greedy, "greedy sampling gives only one choice"
        yield len(request.embedding_bias) in (0, self._base_vocab_size()), "embedding_bias must span the vocabulary"

    def _find_stop(self, ids, stops):
        # A stop string matches only as its own tokens.
        return next((stop for stop in stops if (tail := self._encode(stop)) and ids[-len(tail) :] == tail), None)

    def _kept(self, call, output):
        """The ids without a matched stop. EOS is no match, and stays."""
        if output.matched in (None, self.eos) or call.request.include_stop_token_in_output:
            return output.ids
        return output.ids[: -len(self._encode(output.matched)) if isinstance(output.matched, str) else -1]

    def _chunk(self, call, output):
        ids = self._kept(call, output)
        if not (delta := ids[output.start :]):
            return None
        chunk = {"token_ids": delta, "sequence_index": output.index, "logprobs": self._rows(delta, call)}
        return pb.GenerateResponse(request_id=call.reading.request_id, chunk=chunk | self._counts(call, len(ids)))

    def _complete(self, call, output):
        ids = self._kept(call, output)
        complete = {
            "output_token_ids": ids,
            "sequence_index": output.index,
            "finish_reason": "cancelled" if output.finish == "abort" else output.finish,  # never "stop_word"
            "logprobs": self._rows(ids, call),
            "prompt_logprobs": self._prompt_rows(call, output) if call.reading.prompt_logprobs else [],
            **({} if output.matched == self.eos else output.matched_stop),
            **self._counts(call, len(ids)),
        }
        return pb.GenerateResponse(request_id=call.reading.request_id, complete=complete)

    def _rows(self, ids, call):
        count = call.reading.logprobs
        return [] if count is None else [self._row(token, token, count) for token in ids]

    def _prompt_rows(self, call, output):
        # Each row is labelled with one prompt token but scores the next.
        prompt, count = call.reading.input_ids, call.request.output_config.prompt_logprobs
        pairs = zip(prompt, prompt[1:] + output.ids[:1], strict=False)
        return [self._row(label, scored, count) for label, scored in pairs]

    def _row(self, label, scored, count):
        top = dict(self._alternatives(scored, count)) or {scored: logprob(scored)}  # listed even if none are asked for
        alternatives = [{"token_id": token, "logprob": value} for token, value in top.items()]
        return {"token_id": label, "logprob": top.get(label, 0.0), "top_logprobs": alternatives}


def _constraint(guided):
    kind = GUIDES.get(guided.guide_type)
    if not kind or not guided.guide:  # even plain JSON is ignored without some text
        return None
    return kind, "" if kind == "json_object" else guided.guide
