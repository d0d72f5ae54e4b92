import json
import tracemalloc

import pytest

from specdec import SpecdecError
from specdec.frontend import promptfiles
from specdec.frontend.promptfiles import PromptLine, as_chat, read_prompts

MESSAGES = [{"role": "user", "content": "c"}]
RECORDS = [
    {"prompt": "é\u2028 \x85中"},
    {"prompt_token_ids": [1, 2]},
    {"messages": MESSAGES, "prompt": None},
    {"question_id": 81, "category": "writing", "turns": ["first", "second"]},
]


@pytest.fixture
def read(tmp_path):
    def read(data, name="prompts.jsonl"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return list(read_prompts(tmp_path / name))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_every_form_reads_alike_however_it_was_saved(read, encoding, ending):
    text = f"{ending} \t{ending}".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
    assert read(text.encode(encoding)) == [
        PromptLine(1, "é\u2028 \x85中"),
        PromptLine(3, {"prompt_token_ids": [1, 2]}),
        PromptLine(5, {"messages": MESSAGES}),
        PromptLine(7, as_chat("first"), category="writing"),
    ]


def test_text_is_split_at_line_ends_only(read):
    lines = read(' a\x0c\u2028b\x85c \r\n\n\ufeff{"prompt": "joined file"}', "PROMPTS.TXT")
    assert lines == [PromptLine(1, " a\x0c\u2028b\x85c "), PromptLine(3, '{"prompt": "joined file"}')]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"Hello", "not valid JSON.*column 1.*txt"),
        (b'"Hello"', "must be a mapping"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"id": 1, "promt": "a"}', "Did you mean 'prompt'"),
        (b"{}", "exactly one of"),
        (b'{"prompt": "a", "turns": ["b"]}', "prompt and turns"),
        (b'{"prompt": ""}', "non-empty string"),
        (b'{"prompt": ["a"]}', "non-empty string"),
        (b'{"turns": []}', "non-empty list"),
        (b'{"turns": [3]}', "first turn"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"prompt_token_ids": [' + b"9" * 5000 + b"]}", "not valid JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_costs_only_itself(read, line, words):
    first, bad, last = read(b'{"prompt": "a"}\n' + line + b'\n{"prompt": "b"}\n')
    assert (first, last, bad.line, bad.prompt) == (PromptLine(1, "a"), PromptLine(3, "b"), 2, None)
    with pytest.raises(SpecdecError, match=words):
        raise SpecdecError(bad.error)


def test_damaged_utf16_costs_only_its_line(read):
    data = "a\n".encode("utf-16") + b"\x00\xd8" + "x\nb\n".encode("utf-16-le") + b"c"
    assert [line.prompt for line in read(data, "p.txt")] == ["a", None, "b", None]


def test_the_limit_on_a_line_is_exact(read, monkeypatch):
    monkeypatch.setattr(promptfiles, "MAX_LINE_CHARACTERS", 4)
    lines = read("abcd\r\nabcde\n" + "x" * 50 + "\nabcd\x0cx\nlast", "p.txt")
    assert [line.prompt for line in lines] == ["abcd", None, None, None, "last"]
    assert "limit of 4 characters" in lines[1].error


def test_memory_does_not_grow_with_the_file(tmp_path):
    (tmp_path / "p.txt").write_text(("x" * 4000 + "\n") * 2000)
    tracemalloc.start()
    count = sum(1 for _ in read_prompts(tmp_path / "p.txt"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000
    assert peak < 2**20


@pytest.mark.parametrize("data", [b"", b"\n \r\n", b"\xef\xbb\xbf"])
def test_a_file_without_prompts_is_an_error(read, data):
    with pytest.raises(SpecdecError, match="has no prompts"):
        read(data)


@pytest.mark.parametrize("name", ["absent.jsonl", "", "a\0b"])
def test_an_unreadable_file_is_an_error(tmp_path, name):
    with pytest.raises(SpecdecError, match="Cannot read"):
        next(read_prompts(tmp_path / name))
