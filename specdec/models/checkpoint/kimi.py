"""Kimi's tokenizer, rebuilt from its data. Its own class is in the checkpoint's code, which is never run."""

import base64
from pathlib import Path
from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from specdec.common import checks
from specdec.common.textfiles import read_json_object, read_text
from specdec.errors import SpecdecError

_RANKS, _SETTINGS, _CLASS = "tiktoken.model", "tokenizer_config.json", "tokenization_kimi.TikTokenTokenizer"
_ADDED = 256  # ids after the ranks, whether the settings name them or not
_MAX_PIECE = 1024  # bytes; finding a token's merges takes the square of its length

# A text is cut into these before any merge. Han characters are never part of a word.
_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def has_tokenizer(folder: Path) -> bool:
    """A file of ranks does not say how text is cut, so the settings must name Kimi's class too."""
    if not ((folder / _RANKS).is_file() and (folder / _SETTINGS).is_file()):
        return False
    return _CLASS in str(read_json_object(folder / _SETTINGS).get("auto_map"))


def build_tokenizer(folder: Path) -> Any:
    settings, ranks = read_json_object(folder / _SETTINGS), _read_ranks(folder / _RANKS)
    # tiktoken joins any two neighbours that spell a token, that of the lowest rank first.
    halves = ((token[:cut], token[cut:]) for token in ranks for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in ranks and right in ranks]
    backend = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    cut = pre_tokenizers.Split(Regex("|".join(_PIECES)), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([cut, to_bytes]), decoders.ByteLevel()
    _add_tokens(backend, checks.mapping("added_tokens_decoder", settings.get("added_tokens_decoder") or {}))
    roles = {key: settings.get(key) for key in ("bos_token", "eos_token", "pad_token", "unk_token")}
    roles = {key: each.get("content") if isinstance(each, dict) else each for key, each in roles.items()}
    for key, token in roles.items():
        if token is not None and backend.token_to_id(token) is None:
            raise SpecdecError(f"its {key}, {token!r:.80}, is not among its tokens.")
    template = folder / "chat_template.jinja"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=read_text(template, 16) if template.is_file() else settings.get("chat_template"),
        **roles,
    )


def _read_ranks(path: Path) -> dict[str, int]:
    """Each line is a token's bytes in base64, and its rank. The result is in order, and spelt as byte-level BPE is."""
    try:
        lines = (line.split() for line in path.read_bytes().splitlines() if line.strip())
        entries = sorted((int(rank), base64.b64decode(token, validate=True)) for token, rank in lines)
    except ValueError as error:
        raise SpecdecError(f"{path.name} is damaged ({error}). Download it again.") from error
    letters = bytes_to_unicode()
    ranks = {token.decode("latin-1").translate(letters): rank for rank, token in entries if len(token) <= _MAX_PIECE}
    if list(ranks.values()) != list(range(len(entries))) or not ranks.keys() >= set(letters.values()):
        raise SpecdecError(f"{path.name} is damaged: it must rank distinct tokens from 0, every byte among them.")
    return ranks


def _add_tokens(backend: Tokenizer, named: dict[str, Any]) -> None:
    first = backend.get_vocab_size()
    ids = range(first, first + _ADDED)
    if stray := named.keys() - set(map(str, ids)):
        raise SpecdecError(f"added token {min(stray):.20} is not among the {_ADDED} after the {first} of {_RANKS}.")
    entries = [named.get(str(at), {"content": f"<|reserved_token_{at}|>", "special": True}) for at in ids]
    tokens = [AddedToken(each["content"], special=bool(each.get("special")), normalized=False) for each in entries]
    backend.add_tokens(tokens)
    if [backend.token_to_id(token.content) for token in tokens] != list(ids):
        raise SpecdecError("an added token is spelt as another token is.")
