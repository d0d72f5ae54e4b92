"""How each family of models writes a call, with a tokenizer and a tiny chat template that show its signs."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import tokenizers
import transformers

from specdec import SamplingParams
from specdec.frontend.chat import Call, Chat, Reasoning, Text
from specdec.frontend.inputs import InputProcessor
from specdec.frontend.text import TextStream
from specdec.models.checkpoint.tokenizer import Tokenizer
from specdec.outputs import Delta

VOCABULARY = 320
END = 256
SPECIAL = """</s> <pad> [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|python_tag|> <|eom_id|> <|start|> <|end|>
<|call|> <|channel|> <|message|> <|constrain|> <|tool_call> <tool_call|> <|"|> <|channel> <channel|>""".split()  # noqa: SIM905
ORDINARY = """<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> ｜DSML｜
<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>""".split()  # noqa: SIM905

USER = [{"role": "user", "content": "Hello"}]
CODE = '    if a < b:\n\treturn "né"\n'
ARGUMENTS = {"code": CODE, "count": 2, "label": "12", "options": {"deep": [True, None], "name": "x"}}
EDIT = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "count": {"type": "integer"},
        "label": {"type": "string"},
        "options": {"$ref": "#/$defs/Options"},
    },
    "required": ["code", "count"],
    "$defs": {"Options": {"type": "object", "properties": {"deep": {"type": "array"}, "name": {"type": "string"}}}},
}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("edit", EDIT), tool("edit_time")]


@dataclass(frozen=True)
class Family:
    parser: str
    signs: str
    call: object  # from a name and arguments to its text
    start: str = ""
    between: str | None = ""
    end: str = ""

    def write(self, *calls):
        return self.start + (self.between or "").join(self.call(*call) for call in calls) + self.end


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _object(name, arguments, key="arguments"):
    return _json({"name": name, key: arguments})


def _tags(form, arguments):
    return "".join(
        form.format(key, value if isinstance(value, str) else _json(value), _json(isinstance(value, str)))
        for key, value in arguments.items()
    )


def _invoke(name, arguments):
    return f'<｜DSML｜invoke name="{name}">\n{_tags(_DSML, arguments)}</｜DSML｜invoke>\n'


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in sorted(value.items())) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


_QWEN = "<parameter={0}>\n{1}\n</parameter>\n"
_GLM45, _GLM47 = (
    "<arg_key>{0}</arg_key>\n<arg_value>{1}</arg_value>\n",
    "<arg_key>{0}</arg_key><arg_value>{1}</arg_value>",
)
_DSML = '<｜DSML｜parameter name="{0}" string="{2}">{1}</｜DSML｜parameter>\n'
_DEEPSEEK = {"start": "<｜tool▁calls▁begin｜>", "end": "<｜tool▁calls▁end｜>"}

FAMILIES = {
    "hermes": Family("hermes", "<tool_call>", lambda n, a: f"<tool_call>\n{_object(n, a)}\n</tool_call>", between="\n"),
    "qwen3.5": Family(
        "qwen3_coder",
        "<tool_call><function=f><parameter=a>",
        lambda n, a: f"<tool_call>\n<function={n}>\n{_tags(_QWEN, a)}</function>\n</tool_call>",
        between="\n",
    ),
    "llama3": Family("llama3_json", "<|start_header_id|>", lambda n, a: _object(n, a, "parameters"), between=None),
    "mistral-v3": Family("mistral", "[TOOL_CALLS]", _object, "[TOOL_CALLS][", ", ", "]"),
    "mistral-v11": Family(
        "mistral", "[TOOL_CALLS][CALL_ID][ARGS]", lambda n, a: f"[TOOL_CALLS]{n}[CALL_ID]a1B2c3D4e[ARGS]{_json(a)}"
    ),
    "mistral-v13": Family("mistral", "[TOOL_CALLS][ARGS]", lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{_json(a)}"),
    "deepseek-v3": Family(
        "deepseek_v3",
        "<｜tool▁sep｜>```json",
        lambda n, a: f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{n}\n```json\n{_json(a)}\n```<｜tool▁call▁end｜>",
        between="\n",
        **_DEEPSEEK,
    ),
    "deepseek-v3.1": Family(
        "deepseek_v31",
        "<｜tool▁sep｜>",
        lambda n, a: f"<｜tool▁call▁begin｜>{n}<｜tool▁sep｜>{_json(a)}<｜tool▁call▁end｜>",
        **_DEEPSEEK,
    ),
    "deepseek-v3.2": Family(
        "deepseek_v32",
        "｜DSML｜function_calls",
        _invoke,
        start="<｜DSML｜function_calls>\n",
        end="</｜DSML｜function_calls>",
    ),
    "deepseek-v4": Family("deepseek_v4", "｜DSML｜", _invoke, "<｜DSML｜tool_calls>\n", "", "</｜DSML｜tool_calls>"),
    "glm-4.5": Family(
        "glm45",
        "<tool_call><arg_key></arg_key>\n<arg_value>",
        lambda n, a: f"<tool_call>{n}\n{_tags(_GLM45, a)}</tool_call>",
        between="\n",
    ),
    "glm-4.7": Family("glm47", "<tool_call><arg_key>", lambda n, a: f"<tool_call>{n}{_tags(_GLM47, a)}</tool_call>"),
    "gpt-oss": Family(
        "openai",
        "<|channel|><|message|>",
        lambda n, a: f"<|channel|>commentary to=functions.{n} <|constrain|>json<|message|>{_json(a)}",
        between=None,
    ),
    "gemma4": Family("gemma4", "<|tool_call><channel|>", lambda n, a: f"<|tool_call>call:{n}{_gemma(a)}<tool_call|>"),
    "smollm2": Family(
        "smollm2", "named SmolLM, trained by Hugging Face<|im_end|>", _object, "<tool_call>[", ", ", "]</tool_call>"
    ),
    "unknown": Family("json", "", _object, "[", ", ", "]"),
}
OTHER_MARKERS = {
    "llama3": "<|python_tag|><|eom_id|>",
    "gpt-oss": "<|start|><|end|><|call|>",
    "gemma4": "<|channel><channel|>",
}


def template(signs, opening=""):
    """It takes any conversation, and ends its prompt with `opening`."""
    tools = "" if "SmolLM" in signs else "{{ tools | tojson if tools }}"
    return (
        "{# " + signs + " #}" + tools + "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }};{% endfor %}"
        "{% if add_generation_prompt %}{{ " + json.dumps(f"assistant:{opening}") + " }}{% endif %}"
    )


def build_tokenizer(chat_template, markers=True):
    """A token for each byte and, with `markers`, one for each marker of every family."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if markers is True:
        markers = [*SPECIAL, *ORDINARY]
    backend.add_special_tokens(["</s>", "<pad>", *(each for each in markers or () if each in SPECIAL)])
    backend.add_tokens([each for each in markers or () if each in ORDINARY])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", bos_token="<pad>", chat_template=chat_template
    )


class Model:
    """The front end of a model that writes what it is given."""

    def __init__(self, chat_template, markers=True, response_template=None, **parsers):
        self.tokenizer = Tokenizer(build_tokenizer(chat_template, markers))
        self.tokenizer.inner.response_template = response_template
        arch, family = SimpleNamespace(vocabulary=VOCABULARY), SimpleNamespace(vision=None)
        source = SimpleNamespace(tokenizer=self.tokenizer, arch=arch, family=family, eos_token_ids=frozenset([END]))
        source.checkpoint = SimpleNamespace(name="model", generation_config={})
        self.inputs = InputProcessor(source, 2**20)
        self.chat = Chat(self.inputs, **parsers)

    def turn(self, messages=USER, **options):
        return self.chat.turn(messages, **options)

    def read(self, turn, text, finish_reason="stop", sizes=(10**6,), **options):
        """The pieces of `text`, which comes in deltas of these `sizes` in tokens, over and over."""
        params = turn.params(SamplingParams(**options))
        stream = TextStream(self.tokenizer, (), params.stop, not params.skip_special_tokens)
        tokens = self.tokenizer.encode(text, False) if isinstance(text, str) else list(text)
        self.reader, pieces, sizes = turn.reader(), [], list(sizes)
        while True:
            sizes.append(size := sizes.pop(0))
            chunk, tokens = tokens[:size], tokens[size:]
            for token in chunk:
                stream.push(token)
            if not tokens:
                stream.finish()
            reason = None if tokens else finish_reason
            pieces += self.reader.feed(Delta(0, 0, stream.take(), chunk, None, None, reason))
            if not tokens:
                return summary(pieces)

    def grammar(self, turn):
        return self.inputs.requests([0], turn.params(SamplingParams()))[0].grammar

    def accepts(self, turn, text):
        """Whether the turn's grammar lets the model write `text`, and then end."""
        grammar = self.grammar(turn)
        tokens = self.tokenizer.encode(text, False)
        return all(map(grammar.advance, tokens)) and (grammar.is_complete or grammar.advance(END))


@cache
def model_of(family, markers=True):
    """It has tokens for its own family's markers, or with `markers` false for none."""
    own = FAMILIES[family].write(("f", {"a": "b"})) + OTHER_MARKERS.get(family, "")
    return Model(template(FAMILIES[family].signs), [each for each in (*SPECIAL, *ORDINARY) if markers and each in own])


def summary(pieces):
    """Neighbouring texts are joined, and a call is its name and its arguments."""
    found = []
    for piece in pieces:
        if isinstance(piece, Call):
            found.append((piece.name, json.loads(piece.arguments)))
        elif found and type(found[-1]) is type(piece):
            found[-1] = type(piece)(found[-1].text + piece.text)
        else:
            assert isinstance(piece, Text | Reasoning) and piece.text
            found.append(piece)
    return found
