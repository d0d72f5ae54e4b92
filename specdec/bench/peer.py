"""transformers' own `generate`, as it comes, to compare with."""

from collections.abc import Callable, Sequence

import torch
import transformers

from specdec.bench.workload import Item
from specdec.errors import SpecdecError
from specdec.models.source import ModelSource
from specdec.sampling import SamplingParams

_NOT_IN_TRANSFORMERS = ("stop", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs")


def check_comparable(params: SamplingParams, quantized: bool) -> None:
    if quantized:
        raise SpecdecError("The transformers baseline does not run quantized weights. Leave out --transformers.")
    if given := [name for name in _NOT_IN_TRANSFORMERS if getattr(params, name)]:
        raise SpecdecError(f"The transformers baseline runs without {', '.join(given)}. Leave out one or the other.")


class Peer:
    def __init__(self, source: ModelSource, dtype: torch.dtype, device: torch.device) -> None:
        transformers.logging.disable_progress_bar()
        models = transformers.AutoModelForImageTextToText if source.family.vision else transformers.AutoModelForCausalLM
        folder = source.checkpoint.folder
        if source.dummy:
            with device:
                model = models.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=dtype)
        else:
            _ = source.checkpoint.weight_files  # downloads them, if no engine has yet
            model = models.from_pretrained(folder, dtype=dtype).to(device)
        model.generation_config = transformers.GenerationConfig()  # the checkpoint's would fill in what is left unset
        self._model, self._device, self._eos = model.eval(), device, source.eos_token_ids

    def __call__(self, batch: Sequence[Item], on_tokens: Callable[[int, int], None]) -> None:
        params, width = batch[0].params, max(len(item.tokens) for item in batch)
        stops = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._eos)}
        padded = torch.tensor([[-1] * (width - len(item.tokens)) + item.tokens for item in batch], device=self._device)
        filters = {name: getattr(params, name) for name in ("temperature", "top_p", "min_p")}
        config = transformers.GenerationConfig(
            max_new_tokens=params.max_tokens,
            min_new_tokens=params.min_tokens or None,
            eos_token_id=sorted(stops) or None,
            pad_token_id=0,
            repetition_penalty=params.repetition_penalty,
            do_sample=params.temperature > 0,
            **(filters | {"top_k": max(0, params.top_k)} if params.temperature else {}),
        )
        torch.manual_seed(params.seed or 0)
        streamer = _Streamer(len(batch), stops, on_tokens)
        self._model.generate(padded.clamp(min=0), config, attention_mask=(padded >= 0).long(), streamer=streamer)


class _Streamer:
    """`generate` hands it the prompts, and then a token for every row, finished or not."""

    def __init__(self, rows: int, stops: set[int], on_tokens: Callable[[int, int], None]) -> None:
        self._running, self._stops, self._on_tokens = list(range(rows)), stops, on_tokens
        self._started = False

    def put(self, value: torch.Tensor) -> None:
        if self._started:
            tokens = value.tolist()
            for row in self._running:
                self._on_tokens(row, 1)
            self._running = [row for row in self._running if tokens[row] not in self._stops]
        self._started = True

    def end(self) -> None:
        self._running = []
