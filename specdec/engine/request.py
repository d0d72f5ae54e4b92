"""One sample of one prompt, as the host knows it."""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from specdec.engine.prompt_image import PromptImage
from specdec.frontend.text import TextStream
from specdec.outputs import CompletionOutput, Logprob
from specdec.sampling import SamplingParams


@dataclass(eq=False)
class Placement:
    """A request's stay on the device. Preemption ends it, and results queued under it are then void."""

    slot: int
    blocks: list[int]
    prefill_end: int  # tokens to read before decoding
    computed: int  # tokens whose keys and values are written or queued
    drafter_read: int  # of those, how many the drafter has too
    idled: bool = False  # the last decode step queued drafted nothing
    published: int = 0  # leading blocks that the prefix cache knows
    uploaded: int = 0  # leading blocks that the device's table knows
    queued: list[int] = field(default_factory=list)  # for each pass in flight, the most tokens that it can add


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then the output
    params: SamplingParams
    limit: int  # most tokens in all
    stop_ids: frozenset[int] = frozenset()
    text: TextStream | None = None
    sample_index: int = 0
    on_update: Callable[["Request"], None] = lambda request: None
    images: tuple[PromptImage, ...] = ()

    placement: Placement | None = None
    block_hashes: list[bytes] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0
    decode_steps: int = 0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        seed = secrets.randbits(128) if self.params.seed is None else self.params.seed
        key = hashlib.blake2b(f"{seed},{self.sample_index}".encode(), digest_size=8).digest()
        self.noise_key = int.from_bytes(key[:4], "little"), int.from_bytes(key[4:], "little")

    def append(self, token: int) -> None:
        """Add an output token, and finish if it is the last. A stop beats the limit."""
        self.tokens.append(token)
        may_stop = len(self.tokens) - self.prompt_length > self.params.min_tokens
        if token in self.stop_ids:
            self.finish("stop", token if token in (self.params.stop_token_ids or ()) else None)
        elif self.text and (stop := self.text.push(token, may_stop)):
            self.finish("stop", stop)
        elif len(self.tokens) >= self.limit:
            self.finish("length")

    def finish(self, reason: str, stop: int | str | None = None) -> None:
        self.finish_reason, self.stop_reason = reason, stop
        if self.text:
            self.text.finish()

    def output(self) -> CompletionOutput:
        tokens = self.tokens[self.prompt_length :]
        asked = self.params.logprobs is not None
        return CompletionOutput(
            index=self.sample_index,
            text=self.text.text if self.text else "",
            token_ids=tokens,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            logprobs=self.logprobs if asked else None,
            cumulative_logprob=sum(at[token].logprob for at, token in zip(self.logprobs, tokens, strict=True))
            if asked
            else None,
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
            decode_steps=self.decode_steps,
        )
