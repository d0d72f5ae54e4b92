"""Tiny Nemotron-H checkpoints, with a random MTP head whose reference is made of transformers' own layers."""

import math

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron

from tests.support import models

NEMOTRON = {
    "hybrid_override_pattern": "ME*-M",
    "num_hidden_layers": 5,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 8,
    "chunk_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
    # transformers 5.17 takes the first for the shortest step, and later versions the second.
    "time_step_min": 0.05,
    "time_step_limit": [0.05, math.inf],
    "num_nextn_predict_layers": 1,
    "pad_token_id": None,
}
# As in the larger published models, and with every option that they leave off.
LATENT = {"moe_latent_size": 16, "mlp_bias": True, "use_bias": True, "n_group": 2, "norm_topk_prob": False}


def make_nemotron(folder, mtp=False, **config):
    """Its tensors have the published names. Its states last for dozens of tokens, so that a wrong one shows."""
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model("nemotron_h", **(models.BASE | NEMOTRON | config))
    model = transformers.AutoModelForCausalLM.from_config(settings)
    _randomise(model)
    settings.save_pretrained(folder)
    tensors = {name.replace("model.", "backbone.", 1): tensor for name, tensor in _one_by_one(model).items()}
    if mtp:
        tensors |= {f"mtp.{name}": tensor for name, tensor in _one_by_one(MtpHead(folder)).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _randomise(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    means = {"A_log": -2, "dt_bias": -1, "D": 1, "weight": 1}
    for name, tensor in module.state_dict().items():
        kind = name.rpartition(".")[2]
        spread = 1 if kind in ("A_log", "dt_bias") else 0.2
        tensor.copy_(spread * torch.randn(tensor.shape, generator=generator) + (tensor.ndim == 1) * means.get(kind, 0))


def _one_by_one(module):
    """Its tensors, with each expert's apart."""
    tensors = {}
    for name, tensor in module.state_dict().items():
        if ".experts." in name:
            stem, _, part = name.rpartition(".")
            tensors |= {f"{stem}.{at}.{part}.weight": each.clone() for at, each in enumerate(tensor)}
        else:
            tensors[name] = tensor
    return tensors


class MtpHead(torch.nn.Module):
    """The one that `make_nemotron` saves. Its `state_dict` has a checkpoint's names, after `mtp.`."""

    def __init__(self, folder):
        super().__init__()
        config = transformers.AutoConfig.from_pretrained(folder)
        config._attn_implementation, config.layers_block_type = "sdpa", config.mtp_layers_block_type
        first, last = self.layers = torch.nn.ModuleList(nemotron.NemotronHBlock(config, at) for at in range(2))
        first.eh_proj = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        first.enorm, first.hnorm, last.final_layernorm = (
            nemotron.NemotronHRMSNorm(config.hidden_size, config.layer_norm_epsilon) for _ in range(3)
        )
        _randomise(self, seed=5)

    def of_text(self, target):
        """A reference for `eagle.worst_error`."""
        (first, last), table = self.layers, target.get_input_embeddings().weight

        @torch.no_grad()
        def reference(history, drafts):
            tokens, logits = history[1:], []
            hidden = target.model(torch.tensor([history[:-1]]), use_cache=False).last_hidden_state[0]
            for token in drafts:
                x = first.eh_proj(torch.cat([first.enorm(table[tokens]), first.hnorm(hidden)], 1))
                state = last.final_layernorm(last(first(x[None])))[0, -1:]
                logits.append(target.lm_head(state))
                tokens, hidden = [*tokens, token], torch.cat([hidden, state])
            return torch.cat(logits)

        return reference
