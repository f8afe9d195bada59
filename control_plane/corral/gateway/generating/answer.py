"""An answer in the making, which can move from one gRPC worker to another."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from corral.engines.generation import Generation
from corral.gateway.exchange import Reply
from corral.gateway.generating.choice import Choice, Delta
from corral.gateway.generating.prompts import PromptReader
from corral.gateway.generating.task import Task
from corral.gateway.inference import Inference
from corral.routing.prefixes import TOKEN_BYTES, PromptBytes, token_bytes
from corral.routing.route import Reading


class Writer(Protocol):
    """An endpoint's form of an answer."""

    id: str

    def opening(self, choices: Sequence[Choice]) -> bytes: ...

    def chunk(self, choice: Choice, delta: Delta) -> bytes: ...

    def closing(self, choices: Sequence[Choice]) -> bytes: ...

    def whole(self, choices: Sequence[Choice], answers: Sequence[Delta]) -> Any: ...


Prepare = Callable[[bytes, PromptReader], tuple[Task, Writer]]


class Answer:
    def __init__(self, task: Task, writer: Writer, reply: Reply, reading: Reading) -> None:
        self.task = task
        self.writer = writer
        self.reply = reply
        self.reading = reading
        prompts = [prompt for prompt in task.prompts for _ in range(task.n)]
        self.choices = [Choice(task, index, prompt) for index, prompt in enumerate(prompts)]
        #: Of each choice, unless they are streamed.
        self.deltas: list[list[Delta]] = [[] for _ in prompts]
        self.tokens = 0
        self.tries = 0
        self.is_closing = False

    @property
    def can_go_on(self) -> bool:
        """An engine starts a grammar and these penalties afresh, whatever its prompt holds."""
        sampling = self.task.sampling
        has_state = sampling.constraint or sampling.frequency_penalty or sampling.presence_penalty
        return not self.is_closing and not (has_state and any(c.ids and not c.finish_reason for c in self.choices))

    def prompt_bytes(self) -> PromptBytes:
        """Of all that the next worker must read. A batch's prompts run on, as they all queue there."""
        data = bytearray()
        for choice in self.choices[:: self.task.n]:
            start = len(data)
            data += token_bytes(choice.prompt.ids) + token_bytes(choice.ids)
            for image in choice.prompt.images:  # their placeholders are all alike
                at = start + image.placeholders[0].offset * TOKEN_BYTES
                data[at : at + TOKEN_BYTES] = image.content_hash[:TOKEN_BYTES]
        return PromptBytes(bytes(data))

    def generation(self, choice: Choice) -> Generation:
        """For what the choice still lacks."""
        sampling, prompt, made = self.task.sampling, choice.prompt, choice.ids
        if sampling.seed is not None:
            sampling = replace(sampling, seed=sampling.seed + choice.index % self.task.n + len(made))
        if made:
            sampling = replace(sampling, min_tokens=max(sampling.min_tokens - len(made), 0), prompt_logprobs=False)
        # Of one width, and none the start of another, since SGLang aborts every id that starts with the one it gets.
        request_id = self.writer.id if self.tries == 1 else f"try{self.tries}-{self.writer.id}"
        return Generation(
            request_id if len(self.choices) == 1 else f"{request_id}-{choice.index:03}",
            prompt.ids + made if made else prompt.ids,
            sampling,
            # Not every engine can be asked for no tokens, so one is made and dropped.
            None if prompt.max_tokens is None else max(prompt.max_tokens - len(made), 1),
            vocab_size=self.reading.model.vocab_size,
            images=prompt.images,
            unexpanded_ids=prompt.unexpanded_ids + made if prompt.images else (),
        )


#: How an endpoint reads its request for gRPC workers.
Begin = Callable[[Inference, Reading], Awaitable[Answer]]


async def begin(inference: Inference, reading: Reading, prepare: Prepare) -> Answer:
    reader = await inference.prompt_reader(reading)

    def new_answer() -> Answer:
        task, writer = prepare(inference.request.body, reader)
        if images := task.prompts[0].images:
            inference.images.desk.check_copies(images, task.n)
        return Answer(task, writer, inference.reply, reading)

    return await inference.compute(new_answer)
