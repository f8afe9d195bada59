"""The server, the controls for tests, and the generation loop that all five engines share."""

import copy
import hashlib
import io
import itertools
import json
import queue
import threading
import time
import zipfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import grpc
from smg_grpc_proto.generated import common_pb2
from tokenizers import Tokenizer

from tests.support.ports import HeldPort

from .script import Output, Reading, logprob, play

ANSWER = "Grüße aus 東京, world! The end."
#: The tiny model's. An engine's `eos` is that of its own tokenizer folder.
EOS = 2
VERSION = "1.2"
WEIGHTS = "/nowhere/weights"
SERVER_OPTIONS = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 256 << 20)]
#: SGLang's and MLX's. Without them, a server hangs up on a client that pings more often than every 5 minutes.
PINGS_EVERY_10_SECS = (
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)


@dataclass(eq=False)
class Call:
    request: object
    reading: Reading
    context: grpc.ServicerContext
    #: Indices of the choices that Abort has hit.
    aborted: set[int] = field(default_factory=set)


#: By room, the roles that have come to it. It stands for the engines' transfers.
_ARRIVED = defaultdict(set)


class ScriptedEngine:
    """While `gate` is clear, a generation stops after `gate_after` tokens.

    A subclass names its `kind`, its messages `pb` and its `add_service`. It turns a request into a Reading (`_read`),
    says what it refuses (`_checks`), and turns an Output into a response or None (`_chunk`, `_complete`).
    """

    dp_size = 1
    ping_options = ()
    #: Whether a stop on the last allowed token is reported as "length".
    length_wins = False
    #: Whether streamed Completes wait until every choice has finished.
    completes_together = False
    no_tokenizer_code = grpc.StatusCode.FAILED_PRECONDITION

    def __init__(self, tokenizer_folder, model="test-model", *, api_key=None, host="127.0.0.1", tls=None):
        self.folder, self.model, self.api_key, self._tls = Path(tokenizer_folder), model, api_key, tls
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self.vocab_size = self.tokenizer.get_vocab_size()
        eos = json.loads((self.folder / "tokenizer_config.json").read_bytes())["eos_token"]
        self.eos = self.tokenizer.token_to_id(eos["content"] if isinstance(eos, dict) else eos)
        self._port = HeldPort(host)
        self.port, self.authority = self._port.port, self._port.authority
        self.url = f"{'grpcs' if tls else 'grpc'}://{self.authority}"
        #: A text or a list of token ids. EOS follows it.
        self.answer = ANSWER
        #: If set, choices take these in turn instead, starting over after the last.
        self.answers = None
        #: If set, a function from the prompt's text to the answer. It comes before both.
        self.answer_to = None
        self.chunk_size = 1
        self.context_length = 512
        #: If set, it is reported as `max_req_input_len`.
        self.max_input_length = None
        self.cached_tokens = 0
        #: How many tokens are likelier than the chosen one.
        self.likelier_tokens = 0
        self.is_generation = True
        self.tokenizer_path = WEIGHTS
        self.serves_tokenizer = True
        self.checksum = None
        self.sampling_defaults = ""
        self.healthy = True
        #: A status code with which Generate and Embed fail at once.
        self.refusal = None
        #: How a stream ends: "complete", "silently", or a status code.
        self.ending = "complete"
        self.gate, self.gate_after = threading.Event(), 1
        self.gate.set()
        self.flush_fails = False
        #: A queue of the fields of KV event batches.
        self.kv_events, self.subscriptions = None, 0
        self.role = "regular"
        self.supports_vision = False
        #: Added to what GetServerInfo tells.
        self.launch = {}
        #: One entry for each Generate, refused or not. `seen` holds Readings as dicts.
        self.requests, self.metadata, self.seen = [], [], []
        self.aborted, self.embedded = [], []
        #: The names of the checks that Corral has sent.
        self.checks = []
        #: While this is set, checks get ANSWER at once, whatever else is scripted, and are recorded nowhere else.
        self.passes_checks = True
        self.running = self.flushes = 0
        self._calls = []
        self._deck = self._turns = None
        self._lock = threading.Lock()
        self._server = None

    def start(self, with_service=True):
        self._server = grpc.server(ThreadPoolExecutor(64), options=[*SERVER_OPTIONS, *self.ping_options])
        if with_service:
            self.add_service(self._server)
        if self._tls:
            self._server.add_secure_port(self.authority, self._tls)
        else:
            self._server.add_insecure_port(self.authority)
        self._server.start()
        return self

    def stop(self):
        server, self._server = self._server, None
        if server:
            server.stop(None).wait()

    def close(self):
        self.stop()
        self._port.close()

    # A method below is served only where the engine's protocol has it.

    def HealthCheck(self, request, context):
        self._authorize(context)
        return self.pb.HealthCheckResponse(healthy=self.healthy, message="" if self.healthy else "still warming up")

    def GetModelInfo(self, request, context):
        self._authorize(context)
        facts = {
            "model_path": WEIGHTS,
            "tokenizer_path": self.tokenizer_path,
            "served_model_name": self.model,
            "is_generation": self.is_generation,
            "supports_vision": self.supports_vision,
            "max_context_length": self.context_length,
            "max_req_input_len": self.max_input_length or self.context_length,
            "vocab_size": self.vocab_size,
            "eos_token_ids": [self.eos],
            "default_sampling_params_json": self.sampling_defaults,
        }
        reply = self.pb.GetModelInfoResponse
        return reply(**{name: fact for name, fact in facts.items() if name in reply.DESCRIPTOR.fields_by_name})

    def GetLoads(self, request, context):
        with self._lock:
            ranks = [call.reading.rank or 0 for call in self._calls]
        memory = {"num_used_tokens": 250, "max_total_num_tokens": 1000, "token_usage": 0.25}
        loads = [
            {"dp_rank": rank, "num_running_reqs": ranks.count(rank), "num_total_reqs": ranks.count(rank), **memory}
            for rank in range(self.dp_size)
        ]
        return self.pb.GetLoadsResponse(version=VERSION, dp_rank_count=len(loads), loads=loads)

    def GetTokenizer(self, request, context):
        if not self.serves_tokenizer:
            context.abort(self.no_tokenizer_code, "the tokenizer is not a local folder")
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as zipped:
            for path in self.folder.iterdir():
                if path.suffix in (".json", ".jinja", ".txt", ".model", ".tiktoken"):
                    zipped.write(path, path.name)
        data = archive.getvalue()
        # Even a small archive takes two chunks.
        for start, end in itertools.pairwise([0, *range(100, len(data), 64 << 10), len(data)]):
            checksum = (self.checksum or hashlib.sha256(data).hexdigest()) if end == len(data) else ""
            yield common_pb2.GetTokenizerChunk(data=data[start:end], sha256=checksum)

    def FlushCache(self, request, context):
        self._authorize(context)
        with self._lock:
            self.flushes += 1
        message = "requests are in flight" if self.flush_fails else "flushed"
        return common_pb2.FlushCacheResponse(success=not self.flush_fails, message=message)

    def SubscribeKvEvents(self, request, context):
        if self.kv_events is None:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "KV events are off")
        self.subscriptions += 1
        while context.is_active():
            with suppress(queue.Empty):
                yield common_pb2.KvEventBatch(**self.kv_events.get(timeout=0.02))

    def Embed(self, request, context):
        return self._handler(context)._embed(request, context)

    def Generate(self, request, context):
        return self._handler(context)._generate(request, context)

    def _handler(self, context):
        """This engine or, for a check that is to pass, an unscripted copy of it."""
        if name := dict(context.invocation_metadata()).get("x-corral-check"):
            self.checks.append(name)
        if not (name and self.passes_checks):
            return self
        plain = copy.copy(self)
        vars(plain).pop("_outputs", None)
        plain.answer, plain.answers, plain.refusal, plain.ending, plain.gate_after = ANSWER, None, None, "complete", -1
        plain.answer_to = None
        plain.requests, plain.metadata, plain.seen, plain.embedded, plain._calls = [], [], [], [], []
        return plain

    def _embed(self, request, context):
        self._authorize(context)
        self.embedded.append(request)
        ids = request.tokenized.input_ids
        self._admit(context, self._prompt_checks(ids))
        return self.pb.EmbedResponse(
            embedding=[len(ids), ids[0], ids[-1], 0.5], embedding_dim=4, prompt_tokens=len(ids)
        )

    def _generate(self, request, context):
        self._authorize(context)
        call = Call(request, self._read(request), context)
        if call.reading.max_tokens is None:
            call.reading.max_tokens = max(self.context_length - len(call.reading.input_ids), 1)
        with self._lock:
            self.seen.append(asdict(call.reading))
            self.metadata.append(dict(context.invocation_metadata()))
            self.requests.append(request)
        self._admit(context, self._checks(request, call.reading))
        with self._lock:
            self._calls.append(call)
            self.running += 1
        try:
            if room := self._room(request):
                self._meet(call, room)
            yield from filter(None, self._respond(call))
        finally:
            with self._lock:
                self._calls.remove(call)
                self.running -= 1

    def _room(self, request):
        return None

    def _meet(self, call, room):
        """Neither leg goes on without the other, and prefill stops by itself."""
        _ARRIVED[room].add(self.role)
        while len(_ARRIVED[room]) < 2 and call.context.is_active():
            time.sleep(0.005)
        if self.role == "prefill":
            call.reading.max_tokens = 1

    def _respond(self, call):
        held_back = []
        for output in self._outputs(call):
            if call.reading.stream:
                yield self._chunk(call, output)
            else:
                output.start = 0
            if output.finish and self.ending == "complete":
                if call.reading.stream and not self.completes_together:
                    yield self._complete(call, output)
                else:
                    held_back.append(output)
        if isinstance(self.ending, grpc.StatusCode):
            call.context.abort(self.ending, "scripted failure")
        for output in sorted(held_back, key=lambda output: output.index):
            yield self._complete(call, output)

    def _outputs(self, call):
        """Each step of each choice, interleaved."""
        rules = {"eos": self.eos, "limit": self._limit(call.reading), "length_wins": self.length_wins}
        choices = {
            index: play(index, _rest(answer, call.reading), call.reading, find_stop=self._find_stop, **rules)
            for index, answer in enumerate(self._deal(call.reading))
        }
        sent = 0
        while choices and call.context.is_active():
            end = sent + self.chunk_size
            if sent <= self.gate_after < end and not self.gate.wait(0.005):
                end = self.gate_after
            for index, whole in list(choices.items()):
                if index in call.aborted:
                    output = Output(index, whole.ids[:sent], "abort", start=sent)
                elif end > sent:
                    output = whole.between(sent, end)
                else:
                    continue
                if output.finish:
                    del choices[index]
                yield output
            sent = end

    def _deal(self, reading):
        if self.answer_to:
            prompt = self.tokenizer.decode(reading.input_ids, skip_special_tokens=False)
            return [self._encode(self.answer_to(prompt))] * reading.n
        with self._lock:
            deck = self.answers or [self.answer]
            if deck is not self._deck:
                self._deck, self._turns = deck, itertools.count()
            answers = [deck[next(self._turns) % len(deck)] for _ in range(reading.n)]
        return [self._encode(answer) if isinstance(answer, str) else answer for answer in answers]

    def _encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def _limit(self, reading):
        return min(reading.max_tokens, self.context_length - len(reading.input_ids))

    def _find_stop(self, ids, stops):
        return next((stop for stop in stops if stop in self.tokenizer.decode(ids, skip_special_tokens=False)), None)

    def _abort(self, request_id, hits=None):
        """End the choices for which `hits(reading, index)` holds. Returns whether there were any."""
        hits = hits or (lambda reading, index: reading.request_id == request_id)
        found = False
        with self._lock:
            self.aborted.append(request_id)
            for call in self._calls:
                indices = {index for index in range(call.reading.n) if hits(call.reading, index)}
                call.aborted |= indices
                found |= bool(indices)
        return found

    def _authorize(self, context):
        if self.api_key and dict(context.invocation_metadata()).get("authorization") != f"Bearer {self.api_key}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong key")

    def _admit(self, context, checks):
        if self.refusal:
            context.abort(self.refusal, "scripted refusal")
        for holds, complaint in checks:
            if not holds:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, complaint)

    def _prompt_checks(self, ids):
        yield len(ids) > 0, "the prompt is empty"
        yield len(ids) < self.context_length, "the prompt is longer than the context"

    def _checks(self, request, reading):
        yield from self._prompt_checks(reading.input_ids)
        yield from reading.range_checks(self.vocab_size)
        yield reading.rank is None or 0 <= reading.rank < self.dp_size, "there is no such rank"

    def _counts(self, call, completion_tokens):
        prompt = {"prompt_tokens": len(call.reading.input_ids), "cached_tokens": self.cached_tokens}
        return {"completion_tokens": completion_tokens, **prompt}

    def _alternatives(self, token, count):
        steps = range(-self.likelier_tokens, count - self.likelier_tokens)
        return [((token + k) % self.vocab_size, logprob(token) - (k if k >= 0 else k / 256)) for k in steps]

    def _top_row(self, token, count):
        pairs = self._alternatives(token, count)
        return {"token_ids": [other for other, _ in pairs], "values": [value for _, value in pairs]}

    def _output_logprobs(self, ids, count):
        if count is None or not ids:
            return None
        rows = [self._top_row(token, count) for token in ids if count]
        return {"token_ids": ids, "token_logprobs": [logprob(token) for token in ids], "top_logprobs": rows}

    def _input_logprobs(self, ids, count):
        """The first token has neither a value nor alternatives."""
        values = [{}, *({"value": logprob(token)} for token in ids[1:])]
        rows = [{}, *(self._top_row(token, count) for token in ids[1:])]
        return {"token_ids": ids, "token_logprobs": values, "top_logprobs": rows if count else []}


def _rest(answer, reading):
    """As a real model does, it goes on from a prompt that ends with the start of its answer."""
    longest = len(answer) if reading.request_id.startswith("try") else 0
    return next((answer[n:] for n in range(longest, 0, -1) if reading.input_ids[-n:] == answer[:n]), answer)
