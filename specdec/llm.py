"""The front door."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from specdec.common import checks
from specdec.common.progress import progress
from specdec.config import EngineConfig, read_config
from specdec.engine.core import Engine
from specdec.errors import SpecdecError
from specdec.frontend.inputs import InputProcessor, Prompt
from specdec.frontend.stepper import Feed, Stepper
from specdec.frontend.streaming import Stream
from specdec.outputs import Delta, RequestOutput
from specdec.parallel.start import start
from specdec.sampling import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A model on a device. `options` are the config keys: `backend`, `speculative_config`, `graph_config`, ..."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        config = EngineConfig.parse("config", {"model": model, **options})
        self._engine = Engine(start(config))
        self._close = weakref.finalize(self, self._engine.close)
        self._close.atexit = config.tensor_parallel_size > 1
        self._stepper = Stepper(self._engine)
        self._inputs = InputProcessor(self._engine.loaded.source, self._engine.settings.max_model_len)

    @classmethod
    def from_config(cls, path: str | Path, **overrides: Any) -> Self:
        """From a YAML file. `overrides` win over its keys."""
        return cls(**read_config(path, overrides))

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any prompt is bad, none runs. `use_tqdm` allows a progress bar."""
        listed = _listed(prompts)
        deltas = self.stream(listed, sampling_params)
        outputs = {}
        try:
            with progress("Generating", len(listed), use_tqdm and len(listed) > 1) as advance:
                for delta in deltas:
                    if delta.output:
                        outputs[delta.prompt_index] = delta.output
                        advance(1)
        finally:
            deltas.close()
        return [outputs[index] for index in range(len(listed))]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """The next turn of one conversation, or of each in a list."""
        given = checks.sequence("messages", messages, 2**31)
        conversations = given if given and isinstance(given[0], list | tuple) else [given]
        prompts = [{"messages": each, "chat_template_kwargs": chat_template_kwargs} for each in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def stream(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None
    ) -> Generator[Delta, None, None]:
        """Like `generate`, yielding what each step adds. Closing the iterator aborts what has not finished."""
        return self._follow(self._checked(prompts, sampling_params))

    async def astream(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None
    ) -> AsyncGenerator[Delta, None]:
        """`stream` for asyncio. It never blocks the event loop, and concurrent calls share the engine's steps."""
        stream = await asyncio.to_thread(self._checked, prompts, sampling_params)
        with Feed(self._stepper, stream) as feed:
            async for batch in feed.batches():
                for delta in batch:
                    yield delta

    def encode(self, prompt: Prompt) -> list[int]:
        """The token ids that `prompt` would run as, or the error that it would raise."""
        return self._inputs.encode(prompt).tokens

    def get_default_sampling_params(self, **overrides: Any) -> SamplingParams:
        """The checkpoint's generation defaults, used when a call gives no `SamplingParams`."""
        return self._inputs.default_params(overrides)

    def stats(self) -> dict[str, Any]:
        """Settings and counters since loading, ready for JSON."""
        return self._engine.stats()

    def close(self) -> None:
        """Free the device's memory, and end any workers."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked(self, prompts: Prompt | Iterable[Prompt], sampling_params: Params) -> Stream:
        listed = _listed(prompts)
        given = self.get_default_sampling_params() if sampling_params is None else sampling_params
        params: list[Any] = list(given) if isinstance(given, list | tuple) else [given] * len(listed)
        if len(params) != len(listed):
            raise SpecdecError(f"There are {len(listed)} prompts but {len(params)} SamplingParams.")
        return Stream(self._inputs, listed, params)

    def _follow(self, stream: Stream) -> Generator[Delta, None, None]:
        # A generator of this object's own, so that an open stream keeps the model from being collected.
        yield from stream.run(self._engine)


def _listed(prompts: Any) -> list[Any]:
    single = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
    return [prompts] if single else list(prompts)
