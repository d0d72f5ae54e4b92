"""Roles and content, as people write them and as templates read them."""

import pytest

from specdec import SpecdecError
from specdec.frontend.conversations import Template, read_messages
from specdec.models.checkpoint.tokenizer import Tokenizer
from tests.support import text as support

PARTS = [{"type": "text", "text": "ab"}, {"type": "text", "text": "cd"}]
LOOP = "{% for part in m.content %}({{ part.text }}){% endfor %}"
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + LOOP + "{% endif %}"


def render(body, *messages):
    tokenizer = Tokenizer(support.build("llama", "{% for m in messages %}" + body + "{% endfor %}"))
    given = [{"role": role, "content": content} for role, content in messages]
    return Template(tokenizer, {}).render(read_messages(given, []))


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
@pytest.mark.parametrize(
    ("body", "from_parts", "from_string"),
    [
        (EITHER, "(ab)(cd)", "ef"),
        (LOOP, "(ab)(cd)", "(ef)"),
        ("{{ m.content }}", "ab\ncd", "ef"),
        ("{{ '>' + m.content }}", ">ab\ncd", ">ef"),
        ("{{ m.content | trim }}", "ab\ncd", "ef"),
        ("{{ m.content if m.content is string else '' }}", "ab\ncd", "ef"),
        ("{{ m.content if m.content is string else m.content[0].text }}", "ab\ncd", "ef"),
    ],
)
def test_content_reaches_the_template_in_a_form_that_it_reads(role, body, from_parts, from_string):
    assert (render(body, (role, PARTS)), render(body, (role, "ef"))) == (from_parts, from_string)


def test_a_template_may_read_parts_for_one_role_only():
    body = "{% if m.role == 'user' %}" + LOOP + "{% else %}{{ m.content + '.' }}{% endif %}"
    assert render(body, ("system", PARTS), ("user", PARTS), ("assistant", PARTS)) == "ab\ncd.(ab)(cd)ab\ncd."


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("User", "user"),
        (" SYSTEM ", "system"),
        ("Human", "user"),
        ("gpt", "assistant"),
        ("AI", "assistant"),
        ("developer", "system"),
        ("Narrator", "Narrator"),
    ],
)
def test_roles(given, meant):
    assert render("{{ m.role }}:{{ m.content }}", (given, "a")) == f"{meant}:a"


def test_a_role_that_the_template_knows_is_kept():
    assert render("{{ 'own' if m.role == 'developer' else m.role }}", ("Developer", "a")) == "own"


def test_a_role_that_the_template_would_leave_out_is_refused():
    body = "{% if m.role in ['user', 'assistant'] %}{{ m.content }}{% endif %}"
    assert render(body, ("human", "a")) == "a"
    with pytest.raises(SpecdecError, match="leaves out messages with the role 'usr'"):
        render(body, ("usr", "a"))
