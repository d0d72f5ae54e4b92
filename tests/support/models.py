"""Tiny random checkpoints, and transformers as the oracle for them."""

import torch
import transformers

VOCABULARY = 128
BASE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
}


def make_model(folder, family="llama", seed=0, shard_size="1GB", **config):
    """Save a model with random norms and biases too, so that dropping or swapping one shows."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **(BASE | config)))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def make_similar(source, folder, noise=0.02):
    """A drafter that agrees with `source` often but not always."""
    model = oracle(source)
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def add_tokenizer(folder, alphabet=None):
    """One token for each ASCII character, and a chat template."""
    import tokenizers

    vocabulary = {chr(code): at for at, code in enumerate(alphabet or range(VOCABULARY))}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.decoder = tokenizers.decoders.Fuse()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template).save_pretrained(folder)
    return folder


def oracle(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


@torch.no_grad()
def assert_greedy(model, prompt, tokens):
    """`tokens` are what transformers' cache-free forward picks after `prompt`, one by one."""
    logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    assert tokens == logits.argmax(-1).tolist()


def assert_same_up_to_a_tie(outputs, expected, margin):
    """Greedy outputs may part ways only where the expected token leads by less than `margin`."""
    for output, other in zip(outputs, expected, strict=True):
        actual, wanted = output.outputs[0], other.outputs[0]
        for token, right, scores in zip(actual.token_ids, wanted.token_ids, wanted.logprobs, strict=True):
            if token != right:
                assert scores[right].logprob - scores[token].logprob < margin
                break


def random_prompts(lengths, seed=0, vocabulary=VOCABULARY):
    """Half of them repeat themselves, so that the n-gram drafter has something to find."""
    generator = torch.Generator().manual_seed(seed)
    prompts = []
    for at, length in enumerate(lengths):
        tokens = torch.randint(vocabulary, (length if at % 2 else min(length, 3),), generator=generator).tolist()
        prompts.append({"prompt_token_ids": (tokens * length)[:length]})
    return prompts


def token_ids(outputs):
    return [sample.token_ids for output in outputs for sample in output.outputs]
