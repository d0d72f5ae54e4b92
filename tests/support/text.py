"""Small tokenizers of each published sort, and a model that writes what a test dictates."""

import io
from functools import cache

import sentencepiece
import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from specdec.engine.plan import SlotResult, TokenScores
from specdec.models.checkpoint.tokenizer import Tokenizer
from tests.support import models
from tests.support.engine import engine_of

SPECIALS = ["<unk>", "<s>", "</s>", "<halt>"]
CORPUS = [
    "the cat and the dog end",
    "cat dog  end   a b c",
    "Great job, catdog.",
    "né 你好 ☕ 🙂 \ufffd 你们好 🙃 🙂🙃",
]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
VOCABULARY = 400  # of the model. Each tokenizer has fewer tokens.

_FALLBACK = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
_WORD_MARK_DECODERS = {
    "llama": decoders.Sequence([*_FALLBACK, decoders.Strip(" ", 1)]),
    "gemma": decoders.Sequence(_FALLBACK),
    "metaspace": decoders.Metaspace(),
}
SORTS = [*_WORD_MARK_DECODERS, "byte-level"]


@cache
def tokenizer(sort):
    return Tokenizer(build(sort))


def build(sort, template=TEMPLATE):
    """As transformers holds it. It puts `<s>` first, and `<think>` is an added token that is not special."""
    backend = _byte_level() if sort == "byte-level" else _word_mark(sort)
    backend.add_special_tokens(SPECIALS)
    backend.add_tokens(["<think>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def make_model(folder, sort):
    build(sort).save_pretrained(folder)
    return models.make_model(folder, vocab_size=VOCABULARY)


def sentencepiece_model():
    """The content of a tokenizer.model that was trained as Llama 2's was."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=file,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return file.getvalue()


def dictate(llm, tokens, alternatives=()):
    """The next sample is `tokens`, one a step. Each is the likeliest, and the `alternatives` follow it."""
    engine, script = engine_of(llm), iter(tokens)

    def deliver(scheduled, _, depth):
        token, wanted = next(script), scheduled.request.params.logprobs
        scores = None
        if wanted is not None:
            top = [token, *(each for each in alternatives if each != token)][:wanted]
            scores = [TokenScores([token, *top], [-1.0, *(-1.0 - at for at in range(len(top)))], 1)]
        type(engine)._deliver(engine, scheduled, SlotResult([token], scores=scores), depth)

    engine._deliver = deliver


def _word_mark(sort):
    words = ["cat", "dog", "end", "the"]
    merges = [("▁", "▁"), *((word[:at], word[at]) for word in words for at in (1, 2)), *(("▁", w) for w in words)]
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyzé你\ufffd"]
    vocabulary = {piece: at for at, piece in enumerate([*pieces, *map("".join, merges)])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if sort == "gemma":
        backend.normalizer = normalizers.Replace(" ", "▁")
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = _WORD_MARK_DECODERS[sort]
    return backend


def _byte_level():
    """Unsplit into words, so that some tokens end one character and start the next."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=310,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*CORPUS, " cat", " dog", " end", "cat"] * 2, trainer)
    return backend
