"""Random MTP heads for tiny Qwen checkpoints, and a cache-free reference from transformers' own layer."""

import copy
from importlib import import_module

import torch
import transformers

from specdec.drafters import mtp
from tests.support import eagle

# model_type -> how the names of its layers' classes start, and that of its rotary table
_CLASSES = {
    "qwen3_5": ("Qwen3_5", "Qwen3_5Text"),
    "qwen3_5_moe": ("Qwen3_5Moe", "Qwen3_5MoeText"),
    "qwen3_next": ("Qwen3Next", "Qwen3Next"),
}


class MtpHead(torch.nn.Module):
    """Its `state_dict` has a checkpoint's names, after `mtp.`. `own` gives it an embedding and an output head."""

    def __init__(self, folder, own=False):
        super().__init__()
        config = copy.deepcopy(transformers.AutoConfig.from_pretrained(folder).get_text_config())
        config._attn_implementation, hidden = "sdpa", config.hidden_size
        config._experts_implementation, kind = "eager", config.model_type.removesuffix("_text")
        qwen, (stem, rotary) = vars(import_module(f"transformers.models.{kind}.modeling_{kind}")), _CLASSES[kind]
        self.layers = torch.nn.ModuleList(
            [qwen[f"{stem}DecoderLayer"](config, config.layer_types.index("full_attention"))]
        )
        self.fc = torch.nn.Linear(2 * hidden, hidden, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            qwen[f"{stem}RMSNorm"](hidden, config.rms_norm_eps) for _ in range(3)
        )
        self.embed_tokens = torch.nn.Embedding(config.vocab_size, hidden) if own else None
        self.lm_head = torch.nn.Linear(hidden, config.vocab_size, bias=False) if own else None
        self.rotary, self._three_axes = qwen[f"{rotary}RotaryEmbedding"](config), kind != "qwen3_next"
        generator = torch.Generator().manual_seed(5)
        for parameter in self.parameters():
            parameter.data = 0.2 * torch.randn(parameter.shape, generator=generator)

    def save_in(self, folder):
        return eagle.edit_tensors(folder, {f"mtp.{name}": tensor for name, tensor in self.state_dict().items()})

    @torch.no_grad()
    def draft_logits(self, target, embedded, hidden, positions, drafts):
        """From the target's input rows, final states and (3, tokens) positions for a whole history."""
        table, head = self.embed_tokens or target.get_input_embeddings(), self.lm_head or target.lm_head
        embedded, hidden, logits = embedded[1:], hidden[:-1], []
        for token in drafts:
            x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], 1))[None]
            places = positions[:, None, : len(hidden)]
            rotation = self.rotary(x, places if self._three_axes else places[0])
            state = self.norm(self.layers[0](x, position_embeddings=rotation))[0, -1:]
            logits.append(head(state))
            embedded, hidden = torch.cat([embedded, table.weight[[token]]]), torch.cat([hidden, state])
            positions = torch.cat([positions, positions[:, -1:] + 1], 1)
        return torch.cat(logits)

    def of_text(self, target):
        """A reference for `worst_error`, on a text model."""

        def reference(history, drafts):
            embedded = (self.embed_tokens or target.get_input_embeddings()).weight[history]
            (hidden,) = eagle.features(target, history, None)
            return self.draft_logits(target, embedded, hidden, torch.arange(len(history)).expand(3, -1), drafts)

        return reference

    def of_images(self, oracle, prompts):
        """The same on a vision model, for requests with these prompts."""

        def reference(history, drafts):
            seen = oracle.find(prompts, history)
            return self.draft_logits(oracle.model, seen.taps[0], seen.taps[-1], seen.positions.expand(3, -1), drafts)

        return reference


def drafting(k=3, **keys):
    return {"method": "mtp", "num_speculative_tokens": k, **keys}


def watch_drafts(monkeypatch):
    """`eagle.watch_drafts`, for MTP heads too."""
    seen = eagle.watch_drafts(monkeypatch)
    monkeypatch.setattr(mtp, "Chain", eagle._Watched)
    return seen
