"""Tiny random vision models, prompts with images, and transformers' cache-free view of them."""

from dataclasses import dataclass, field

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support import hybrids, models

OPEN, CLOSE, IMAGE, VIDEO = 124, 125, 126, 127  # "|", "}", "~" and DEL to the tokenizer
SIDE = 8  # of a token, in pixels
TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "patch_size": 4,
    "initializer_range": 0.2,
}
LEARNT = {"num_position_embeddings": 16}
FAMILIES = {
    "qwen2_5_vl": (
        {"head_dim": 8, "rope_parameters": {"rope_theta": 100.0, "mrope_section": [1, 1, 2]}},
        {"window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": (
        {"num_hidden_layers": 3, "rope_parameters": {"rope_theta": 100.0, "mrope_section": [4, 2, 2]}},
        LEARNT | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_5": (
        hybrids.QWEN35 | {"rope_parameters": hybrids.QWEN35["rope_parameters"] | {"rope_theta": 100.0}},
        LEARNT,
    ),
}
MIXTURES = {
    "qwen3_vl_moe": (FAMILIES["qwen3_vl"][0] | hybrids.QWEN3_MOE | {"mlp_only_layers": [1]}, FAMILIES["qwen3_vl"][1]),
    "qwen3_5_moe": (FAMILIES["qwen3_5"][0] | hybrids.SHARED, LEARNT),
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '|~}' if part.type == 'image' else part.text }}{% endfor %}{% endif %}\n"
    "{% endfor %}assistant:"
)


def make_vision(folder, family, text=None, **top):
    """Low RoPE bases keep every frequency turning, so that one on the wrong axis shows."""
    torch.manual_seed(0)
    own, tower = (FAMILIES | MIXTURES)[family]
    text = models.BASE | own | (text or {})
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=TOWER | tower | {"out_hidden_size": text["hidden_size"]},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=OPEN,
        vision_end_token_id=CLOSE,
        **top,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = torch.randn_like(parameter) - 3
        elif parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    areas = {"shortest_edge": SIDE**2, "longest_edge": 36 * SIDE**2}
    Qwen2VLImageProcessorPil(patch_size=4, size=areas, image_mean=[0.4, 0.5, 0.6]).save_pretrained(folder)
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(models.VOCABULARY)}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE).save_pretrained(folder)
    return folder


def picture(rows, columns, seed=0):
    """Noise that becomes `rows` x `columns` tokens, once it has been scaled a little."""
    shape = rows * SIDE + 1, columns * SIDE - 2, 3
    return Image.fromarray(np.random.default_rng([seed, rows, columns]).integers(256, size=shape, dtype=np.uint8))


def prompt(*parts, seed=0):
    """A number is that many tokens of text, a list is those tokens, and a pair is an image's rows and columns."""
    generator, tokens, images = np.random.default_rng(seed), [], []
    for part in parts:
        if isinstance(part, int):
            tokens += generator.integers(OPEN, size=part).tolist()
        elif isinstance(part, list):
            tokens += part
        else:
            tokens.append(IMAGE)
            images.append(picture(*part, seed + len(images)) if isinstance(part, tuple) else part)
    return {"prompt_token_ids": tokens, "multi_modal_data": {"image": images}}


@dataclass
class Seen:
    """One cache-free pass."""

    logits: torch.Tensor = None
    positions: torch.Tensor = None  # (3, tokens)
    taps: list = field(default_factory=list)  # each layer's input, then the final and normed state


class Oracle:
    def __init__(self, folder, dtype=torch.float32):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).eval()
        self.trunk = self.model.model.language_model
        self.processor = Qwen2VLImageProcessorPil.from_pretrained(folder)

    def expand(self, prompt):
        """Its tokens, and the rest of the model's arguments."""
        if not (images := prompt["multi_modal_data"]["image"]):
            return prompt["prompt_token_ids"], {}
        inputs = dict(self.processor(images, return_tensors="pt"))
        counts = iter((inputs["image_grid_thw"].prod(1) // 4).tolist())
        return [t for t in prompt["prompt_token_ids"] for _ in range(next(counts) if t == IMAGE else 1)], inputs

    @torch.no_grad()
    def __call__(self, prompt, outputs=()):
        """An output that happens to be the placeholder is text. transformers is shown a stand-in with its embedding."""
        tokens, inputs = self.expand(prompt)
        real = torch.tensor([[*tokens, *outputs]])
        is_image = (real == IMAGE) & (torch.arange(real.shape[1]) < len(tokens))
        shown, table, seen = real.masked_fill((real == IMAGE) & ~is_image, 0), self.trunk.embed_tokens, Seen()
        hooks = [
            table.register_forward_hook(lambda *_: table.weight[real]),
            self.trunk.rotary_emb.register_forward_pre_hook(lambda _, a: setattr(seen, "positions", a[1][:, 0])),
            *(
                each.register_forward_pre_hook(lambda _, a: seen.taps.append(a[0][0].clone()))
                for each in self.trunk.layers
            ),
            self.trunk.norm.register_forward_hook(lambda _, a, out: seen.taps.append(out[0])),
        ]
        self.model.model.rope_deltas = None  # or it would carry over from the last pass
        seen.logits = self.model(shown, mm_token_type_ids=is_image.long(), use_cache=False, **inputs).logits[0]
        for hook in hooks:
            hook.remove()
        return seen

    def check(self, prompts, outputs, bias=None, tolerance=2e-3):
        """Greedy tokens under a `logit_bias`, and log-probabilities where the requests asked for them."""
        offsets = torch.tensor([(bias or {}).get(token, 0) for token in range(models.VOCABULARY)])
        for given, output in zip(prompts, outputs, strict=True):
            assert output.prompt_token_ids == self.expand(given)[0]
            sample = output.outputs[0]
            logprobs = self(given, sample.token_ids).logits[len(output.prompt_token_ids) - 1 : -1].log_softmax(-1)
            assert sample.token_ids == (logprobs + offsets).argmax(-1).tolist()
            for found, row in zip(sample.logprobs or (), logprobs, strict=False):
                assert all(abs(entry.logprob - row[token]) < tolerance for token, entry in found.items())

    def find(self, prompts, history):
        """The pass over `history`, which continues exactly one of `prompts`."""
        ((given, tokens),) = [(p, t) for p in prompts if history[: len(t := self.expand(p)[0])] == t]
        return self(given, history[len(tokens) :])
