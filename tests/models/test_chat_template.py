from datetime import datetime

import pytest

from mechprobe.models.loading.tokenizer import apply_chat_template
from tests.checkpoints import llama_tokenizer

TURNS = [{"role": "user", "content": "Hello"}]


def rendered(template):
    tokenizer = llama_tokenizer()
    tokenizer.chat_template = template
    return apply_chat_template(tokenizer, TURNS, tokenize=False), tokenizer


@pytest.mark.parametrize("form", ["%d %b %Y", "%d %B %Y", "%B %-d, %Y", "%A %F %H:%M", "%%d %j"])
@pytest.mark.parametrize(
    "use",
    [
        "{{ strftime_now('FORM') }}",
        "{% if strftime_now is defined %}{% set day = '' + strftime_now('FORM') %}{% endif %}"
        "{{ day }}",
        "{% macro day(form) %}{{ strftime_now(form) }}{% endmacro %}{{ day('FORM') }}",
    ],
)
def test_a_template_is_always_told_the_same_date(use, form):
    assert rendered(use.replace("FORM", form))[0] == datetime(2024, 7, 26).strftime(form)


@pytest.mark.parametrize("start", ["", "\n", "  {% if true %}a{% endif %}", " b"])
def test_nothing_else_in_a_template_changes(start):
    text, tokenizer = rendered(start + "{{ messages[0].content }}")
    assert text == tokenizer.apply_chat_template(TURNS, tokenize=False)
