"""A tokenizer from a GGUF file's metadata.

transformers can build one too, but it reads the file again, and where it does not know a file's way of splitting text
it takes GPT-2's without a word.
"""

import logging
from dataclasses import dataclass
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.checkpoint.gguf.header import Header

log = logging.getLogger(__name__)

_MAX_PIECE = 256  # characters in a SentencePiece token that merges can make
_MARK = "▁"
# A file has one EOS token and seldom lists the others that end a turn, so they are known by their text.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}


@dataclass(frozen=True)
class _Splitting:
    """What a byte-level tokenizer does before it merges. A file has only a name for this, `tokenizer.ggml.pre`."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_words: bool = False  # a piece that is in the vocabulary is one token, whatever the merges say
    nfc: bool = False
    bos: bool = False  # for a file that does not say


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+| ?[^\s\p{L}\p{N}]+[\r\n]*"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_CJK = r"[\x{4e00}-\x{9fa5}\x{800}-\x{4e00}\x{ac00}-\x{d7ff}]+"
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3": _Splitting((_LLAMA3,), whole_words=True, bos=True),
        "smaug-bpe dbrx": _Splitting((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": _Splitting((rf"{_WORDS}|\p{{N}}|{_SPACES}",), nfc=True),
        "tekken pixtral": _Splitting((_TEKKEN,), whole_words=True, bos=True),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "deepseek-coder": _Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
        "gpt-2": _Splitting((_GPT2,)),
        "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    }.items()
    for name in names.split()
}


def end_tokens(header: Header) -> list[int]:
    vocabulary = _Vocabulary(header)
    added = vocabulary.of_type(TokenType.CONTROL, TokenType.USER_DEFINED)
    return sorted({*vocabulary.ids("eos", "eot", "eom"), *(at for at in added if vocabulary.tokens[at] in _ENDS)})


def build_tokenizer(header: Header) -> Any:
    """One of transformers', with the chat template. None if the file has no vocabulary."""
    vocabulary = _Vocabulary(header)
    if (kind := vocabulary.get("model", "none")) in ("none", "no_vocab") or not vocabulary.tokens:
        return None
    if kind not in ("gpt2", "llama"):
        raise SpecdecError(f"its tokenizer.ggml.model is {kind!r:.80}. Supported: gpt2, llama.")
    backend, usual_bos = _byte_level(vocabulary) if kind == "gpt2" else (_sentencepiece(vocabulary), True)
    special = {*vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN), *vocabulary.ids("bos", "eos")}
    added = sorted({*special, *vocabulary.of_type(TokenType.USER_DEFINED)})
    backend.add_tokens([AddedToken(vocabulary.tokens[at], normalized=False, special=at in special) for at in added])
    before = vocabulary.ids("bos") if vocabulary.get("add_bos_token", usual_bos) else []
    after = vocabulary.ids("eos") if vocabulary.get("add_eos_token") else []
    backend.post_processor = processors.TemplateProcessing(
        single=["bos"] * len(before) + ["$A"] + ["eos"] * len(after),
        special_tokens=[
            {"id": role, "ids": ids, "tokens": [vocabulary.tokens[at] for at in ids]}
            for role, ids in {"bos": before, "eos": after}.items()
        ],
    )
    named = {f"{role}_token": vocabulary.tokens[at] for role in ("bos", "eos") for at in vocabulary.ids(role)}
    if template := header.metadata.get("tokenizer.chat_template"):
        named["chat_template"] = checks.text("tokenizer.chat_template", template)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


class _Vocabulary:
    """The metadata under `tokenizer.ggml`."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.tokens = self.array("tokens", str)
        self._types = self.for_each_token("token_type", int, TokenType.NORMAL)

    def get(self, key: str, default: Any = None) -> Any:
        return self.header.metadata.get(f"tokenizer.ggml.{key}", default)

    def array(self, key: str, kind: type) -> list[Any]:
        items = self.get(key, [])
        if not isinstance(items, list) or (items and not isinstance(items[0], kind)):
            raise checks.refuse(self._title(key), f"an array of {kind.__name__}", items)
        return items

    def for_each_token(self, key: str, kind: type, default: Any) -> list[Any]:
        items = self.array(key, kind) or [default] * len(self.tokens)
        if len(items) != len(self.tokens):
            raise SpecdecError(f"{self._title(key)} has {len(items)} entries for {len(self.tokens)} tokens.")
        return items

    def of_type(self, *types: int) -> list[int]:
        return [at for at, kind in enumerate(self._types) if kind in types]

    def ids(self, *roles: str) -> list[int]:
        """Of the tokens that have these roles. As in llama.cpp, one outside the vocabulary is none."""
        keys = (f"{role}_token_id" for role in roles)
        given = (checks.integer(self._title(key), self.get(key, -1), -1, 2**32) for key in keys)
        return [at for at in given if 0 <= at < (len(self.tokens) or 2**31)]

    def by_text(self) -> dict[str, int]:
        """Without the tokens that only pad the vocabulary to the model's size, such as [PAD151700]."""
        padding = {at for at in self.of_type(TokenType.UNUSED) if self.tokens[at] == f"[PAD{at}]"}
        return {self.tokens[at]: at for at in reversed(range(len(self.tokens))) if at not in padding}

    def _title(self, key: str) -> str:
        return f"tokenizer.ggml.{key} in {self.header.name}"


def _byte_level(vocabulary: _Vocabulary) -> tuple[Tokenizer, bool]:
    """And whether this kind starts a text with BOS."""
    if not (name := vocabulary.get("pre")):
        name = "qwen2" if vocabulary.header.metadata["general.architecture"].startswith("qwen") else "default"
        log.warning(
            "%s has no tokenizer.ggml.pre, so text may be split wrongly. Taking %r.", vocabulary.header.name, name
        )
    if not isinstance(name, str) or not (splitting := _SPLITTINGS.get(name)):
        raise SpecdecError(f"its tokenizer.ggml.pre is {name!r:.80}. Supported: {', '.join(_SPLITTINGS)}.")
    merges = [merge.partition(" ")[::2] for merge in vocabulary.array("merges", str)]
    backend = Tokenizer(models.BPE(vocabulary.by_text(), merges, ignore_merges=splitting.whole_words))
    if splitting.nfc:
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
    return backend, splitting.bos


def _sentencepiece(vocabulary: _Vocabulary) -> Tokenizer:
    """Any two pieces that spell a third are merged, the third with the best score first."""
    tokens, scores, ids = vocabulary.tokens, vocabulary.for_each_token("scores", float, 0.0), vocabulary.by_text()
    merges = []
    for at in sorted(vocabulary.of_type(TokenType.NORMAL), key=lambda at: -scores[at]):
        piece = tokens[at] if len(tokens[at]) <= _MAX_PIECE else ""
        halves = ((piece[:cut], piece[cut:]) for cut in reversed(range(1, len(piece))))
        merges += [(left, right) for left, right in halves if left in ids and right in ids]
    unknown = next((tokens[at] for at in vocabulary.ids("unknown") or vocabulary.of_type(TokenType.UNKNOWN)), None)
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    marked = vocabulary.get("add_space_prefix", True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_MARK, "always" if marked else "never", split=False)
    steps = [decoders.Replace(_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if marked else steps)
    return backend
