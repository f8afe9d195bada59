"""Splits a request into legs, as a router does."""

import asyncio
import secrets
from dataclasses import dataclass

from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb
from smg_grpc_proto.generated.tokenspeed_encoder_pb2 import EncodeRequest
from smg_grpc_proto.generated.tokenspeed_encoder_pb2_grpc import TokenSpeedEncoderStub

from tests.support import worker_admin
from tests.worker.process import Client, read_all


class RoleClient(Client):
    async def ready(self):
        await self.until_healthy()
        self.info = await self.stub.GetServerInfo(pb.GetServerInfoRequest())
        self.bootstrap_port = int(self.info.server_args["disaggregation_bootstrap_port"] or 0)
        self.bootstrap_address = f"127.0.0.1:{self.bootstrap_port}"
        return self

    def new_room(self):
        return {
            "bootstrap_host": "127.0.0.1",
            "bootstrap_port": self.bootstrap_port,
            "bootstrap_room": secrets.randbits(63),
        }

    async def encode(self, message):
        assert (await TokenSpeedEncoderStub(self.channel).Encode(message)).accepted

    def start(self, message):
        return asyncio.create_task(read_all(self.stub.Generate(message)))

    def holdings(self):
        return worker_admin.holdings(self.process.address)

    def records(self, id_prefix):
        return worker_admin.records(self.process.address, id_prefix)

    async def until_holding(self, **counts):
        def holds():
            holdings = self.holdings()
            return all(getattr(holdings, name) == count for name, count in counts.items())

        await asyncio.to_thread(worker_admin.wait_for, holds, lambda: f"{counts}, not:\n{self.holdings()}")

    async def until_idle(self):
        await asyncio.to_thread(worker_admin.wait_idle, self.process.address)


@dataclass
class Legs:
    encode: list[EncodeRequest]
    prefill: pb.GenerateRequest
    decode: pb.GenerateRequest


@dataclass
class Group:
    prefill: RoleClient
    decode: RoleClient | None
    encode: RoleClient | None = None  # without one, prefill gets the pixels

    def split(self, message):
        legs = Legs([], pb.GenerateRequest(), pb.GenerateRequest())
        legs.prefill.CopyFrom(message)
        legs.prefill.kv_bootstrap_info.CopyFrom(pb.KvBootstrapInfo(**self.prefill.new_room()))
        legs.decode.CopyFrom(legs.prefill)
        for index, item in enumerate(message.mm_inputs.items):
            legs.decode.mm_inputs.items[index].ClearField("encoder_input")
            if self.encode:
                legs.prefill.mm_inputs.items[index].ClearField("encoder_input")
                room = legs.prefill.encode_bootstrap_info.items.add(item_index=index, **self.encode.new_room())
                legs.encode.append(encode_request(item, f"{message.request_id}-image{index}", room.bootstrap_room))
        return legs

    async def run(self, message):
        """Decode's responses."""
        legs = self.split(message)
        encodes = [self.encode.encode(leg) for leg in legs.encode]
        return (await asyncio.gather(self.decode.start(legs.decode), self.prefill.start(legs.prefill), *encodes))[0]

    async def until_idle(self):
        for worker in (self.encode, self.prefill, self.decode):
            if worker:
                await worker.until_idle()


def encode_request(item, request_id=None, room=None):
    return EncodeRequest(
        request_id=request_id or secrets.token_hex(8),
        mm_inputs={"items": [item]},
        items=[{"bootstrap_room": room or secrets.randbits(63)}],
    )


def answer(responses):
    """What a client would make of them: for each choice its tokens, how it ended, and its logprobs."""
    choices = {}
    is_streamed = any(response.HasField("chunk") for response in responses)
    for response in responses:
        part = getattr(response, response.WhichOneof("response"))
        choice = choices.setdefault(part.index, {"tokens": [], "logprobs": [], "top_logprobs": []})
        if response.HasField("complete"):
            choice["end"] = part.finish_reason, part.matched_token_id, part.prompt_tokens, part.completion_tokens
        if response.HasField("chunk") or not is_streamed:
            choice["tokens"] += part.token_ids if is_streamed else part.output_ids
            choice["logprobs"] += part.output_logprobs.token_logprobs
            choice["top_logprobs"] += [list(row.token_ids) for row in part.output_logprobs.top_logprobs]
    return [choices[index] for index in sorted(choices)]
