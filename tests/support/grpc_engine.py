"""A scripted engine with the TokenSpeed protocol's quirks, for faults and exact token sequences."""

import hashlib
import io
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2_grpc as rpc
from tokenizers import Tokenizer

from tests.support.ports import HeldPort

ANSWER = "Grüße aus 東京, world! The end."
EOS = 2


class GrpcEngine(rpc.TokenSpeedSchedulerServicer):
    """While `gate` is clear, a generation stops after `gate_after` tokens."""

    def __init__(self, tokenizer_folder, model="test-model", *, api_key=None, host="127.0.0.1", tls=None):
        self.folder, self.model, self.api_key, self._tls = tokenizer_folder, model, api_key, tls
        self.tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
        self._port = HeldPort(host)
        self.port, self.authority = self._port.port, self._port.authority
        self.url = f"{'grpcs' if tls else 'grpc'}://{self.authority}"
        self.answer = ANSWER
        self.tokenizer_path = "/nowhere/weights"
        self.serves_tokenizer = True
        self.checksum = None
        self.sampling_defaults = ""
        self.healthy = True
        #: A status code with which Generate fails at once.
        self.refusal = None
        #: How a stream ends: "complete", "silently", or a status code.
        self.ending = "complete"
        self.gate, self.gate_after = threading.Event(), 1
        self.gate.set()
        self.requests, self.aborted, self.metadata = [], [], []
        self.running = 0
        self._server = None

    def start(self, with_service=True):
        self._server = grpc.server(ThreadPoolExecutor(16), options=[("grpc.so_reuseport", 0)])
        if with_service:
            rpc.add_TokenSpeedSchedulerServicer_to_server(self, self._server)
        if self._tls:
            self._server.add_secure_port(self.authority, grpc.ssl_server_credentials([self._tls]))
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

    def HealthCheck(self, request, context):
        self._authorize(context)
        return pb.HealthCheckResponse(healthy=self.healthy, message="" if self.healthy else "still warming up")

    def GetModelInfo(self, request, context):
        self._authorize(context)
        return pb.GetModelInfoResponse(
            model_path="/nowhere/weights",
            tokenizer_path=self.tokenizer_path,
            served_model_name=self.model,
            max_context_length=512,
            default_sampling_params_json=self.sampling_defaults,
        )

    def GetServerInfo(self, request, context):
        reply = pb.GetServerInfoResponse(tokenspeed_version="1.2")
        reply.server_args.update({"dp_size": 4, "device": "cuda:1"})
        return reply

    def GetLoads(self, request, context):
        load = pb.SchedulerLoad(num_running_reqs=self.running, num_used_tokens=250, max_total_num_tokens=1000)
        return pb.GetLoadsResponse(loads=[load])

    def GetTokenizer(self, request, context):
        if not self.serves_tokenizer:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the tokenizer is not a local folder")
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as zipped:
            for path in self.folder.iterdir():
                if path.suffix != ".safetensors":
                    zipped.write(path, path.name)
        data = archive.getvalue()
        yield common_pb2.GetTokenizerChunk(data=data[:100])
        yield common_pb2.GetTokenizerChunk(data=data[100:], sha256=self.checksum or hashlib.sha256(data).hexdigest())

    def Abort(self, request, context):
        self.aborted.append(request.request_id)
        return pb.AbortResponse(success=True)

    def Generate(self, request, context):
        self._authorize(context)
        self.requests.append(request)
        self.metadata.append(dict(context.invocation_metadata()))
        if self.refusal:
            context.abort(self.refusal, "scripted refusal")
        self.running += 1
        try:
            yield from self._generate(request, context)
        finally:
            self.running -= 1

    def _generate(self, request, context):
        whole = self.tokenizer.encode(self.answer, add_special_tokens=False).ids
        ids = whole[: request.sampling_params.max_new_tokens]
        for count, token in enumerate(ids):
            while count == self.gate_after and not self.gate.wait(0.005):
                if not context.is_active():
                    return
            yield pb.GenerateResponse(chunk=pb.GenerateStreamChunk(token_ids=[token], completion_tokens=count + 1))
        if isinstance(self.ending, grpc.StatusCode):
            context.abort(self.ending, "scripted failure")
        if self.ending == "complete":
            # Complete repeats the last delta. A matched stop token is counted, but not sent.
            stopped = {"finish_reason": "stop", "completion_tokens": len(ids) + 1, "matched_token_id": EOS}
            cut_short = {"finish_reason": "length", "completion_tokens": len(ids)}
            end = stopped if ids == whole else cut_short
            yield pb.GenerateResponse(complete=pb.GenerateComplete(output_ids=ids[-1:], **end))

    def _authorize(self, context):
        if self.api_key and dict(context.invocation_metadata()).get("authorization") != f"Bearer {self.api_key}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong key")
