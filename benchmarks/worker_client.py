"""Streams from Corral's own worker over gRPC, with no router between."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import grpc
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2_grpc import TokenSpeedSchedulerStub

#: A prompt, and its sampling fields. `logprobs` asks for those of its tokens.
Ask = tuple[Sequence[int], Mapping[str, Any]]


class Prefill(NamedTuple):
    """The worker that computes the prompts."""

    address: str
    bootstrap_port: int
    buffer_tokens: int


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)  # of each message, in seconds since the request


async def wait_until_serving(address: str, is_running: Callable[[], bool]) -> pb.GetServerInfoResponse:
    async with grpc.aio.insecure_channel(address) as channel:
        while is_running():
            with suppress(grpc.aio.AioRpcError):
                info: pb.GetServerInfoResponse = await TokenSpeedSchedulerStub(channel).GetServerInfo(
                    pb.GetServerInfoRequest()
                )
                return info
            await asyncio.sleep(0.1)
    raise RuntimeError("the worker ended before it served")


async def generate(address: str, asks: Sequence[Ask], prefill: Prefill | None = None) -> list[Answer]:
    """All at once, or with `prefill` as many as its buffer holds."""
    room_tokens = all_tokens = prefill.buffer_tokens if prefill else math.inf
    has_room = asyncio.Condition()
    async with AsyncExitStack() as stack:
        stubs = [
            TokenSpeedSchedulerStub(await stack.enter_async_context(grpc.aio.insecure_channel(one)))
            for one in ([address, prefill.address] if prefill else [address])
        ]

        async def ask(prompt: Sequence[int], fields: Mapping[str, Any]) -> Answer:
            nonlocal room_tokens
            sampling = {"ignore_eos": True, **fields}
            message = pb.GenerateRequest(
                request_id=secrets.token_hex(16),
                tokenized={"input_ids": prompt},
                return_logprob=sampling.pop("logprobs", False),
                sampling_params=sampling,
                stream=True,
            )
            if prefill:
                room = message.kv_bootstrap_info
                room.bootstrap_host, room.bootstrap_port = "127.0.0.1", prefill.bootstrap_port
                room.bootstrap_room = secrets.randbits(63)
            async with has_room:
                await has_room.wait_for(lambda: len(prompt) <= room_tokens or room_tokens == all_tokens)
                room_tokens -= len(prompt)
            legs = [asyncio.create_task(_read(stub.Generate(message))) for stub in stubs]
            await legs[-1]  # a prefill ends once its KV is taken
            async with has_room:
                room_tokens += len(prompt)
                has_room.notify_all()
            return await legs[0]

        return list(await asyncio.gather(*(ask(*one) for one in asks)))


async def _read(call: Any) -> Answer:
    answer, started = Answer(), time.perf_counter()
    async for response in call:
        if response.HasField("chunk"):
            answer.tokens += response.chunk.token_ids
            answer.logprobs += response.chunk.output_logprobs.token_logprobs
            answer.arrivals.append(time.perf_counter() - started)
    return answer
