"""System messages stay where the client put them, whatever the template does with them."""

import pytest

from manyrail.text.chat.template import ChatTemplate


def template(messages="messages", check="", head=""):
    return (
        f"{head}{{% for m in {messages} %}}{check}[{{{{ m.role }}}} {{{{ m.content }}}}"
        "{{ m.tool_calls[0].function.name if m.tool_calls }}]{% endfor %}[assistant"
    )


def reject_if(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


OTHERS = "messages if m.role != 'system'"
KEEPS = template()
REJECTS = template(check=reject_if("m.role == 'system' and not loop.first"))
DROPS = template("messages if m.role != 'system' or m is sameas messages[0]")
HOISTS = template(
    OTHERS,
    head="[system {{ messages | selectattr('role', '==', 'system') | join(attribute='content') }}]",
)
NO_SYSTEM = template(check=reject_if("(m.role == 'user') != (loop.index0 % 2 == 0)"))
FIRST_DEVELOPER_ONLY = template(check=reject_if("m.role == 'developer' and not loop.first"))

ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}


def render(source, letters):
    """Each letter is a message of that role, whose text is its index. `c` is a tool call."""
    messages = [
        CALL if letter == "c" else {"role": ROLES[letter], "content": str(index)}
        for index, letter in enumerate(letters)
    ]
    return ChatTemplate(source, {}).render(messages).removesuffix("[assistant").replace("\n\n", "+")


@pytest.mark.parametrize("source", [REJECTS, DROPS, HOISTS], ids=["rejects", "drops", "hoists"])
@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("sus", "[system 0][user 1+2]"),
        ("susadu", "[system 0][user 1+2][assistant 3][user 4+5]"),
        ("suasa", "[system 0][user 1][assistant 2][user 3][assistant 4]"),
        ("sucstt", "[system 0][user 1][assistant f][tool 4][tool 5][user 3]"),
        ("suu", "[system 0][user 1][user 2]"),
    ],
)
def test_a_later_message_becomes_user_text(source, letters, expected):
    assert render(source, letters) == expected


@pytest.mark.parametrize(
    ("source", "letters", "expected"),
    [
        (KEEPS, "sdusa", "[system 0][system 1][user 2][system 3][assistant 4]"),
        (REJECTS, "sdsu", "[system 0+1+2][user 3]"),
        (DROPS, "sdu", "[system 0+1][user 2]"),
        (NO_SYSTEM, "sduasu", "[user 0+1+2][assistant 3][user 4+5]"),
        (FIRST_DEVELOPER_ONLY, "dud", "[developer 0][user 1][system 2]"),
    ],
    ids=["in place", "leading, rejected", "leading, dropped", "no system role", "later developer"],
)
def test_no_more_is_changed_than_the_template_needs(source, letters, expected):
    assert render(source, letters) == expected


def test_a_system_message_does_not_cost_the_generation_prompt():
    source = (
        "{% for m in messages %}[{{ m.content }}]{{ 'Reply:' if m.role == 'user' }}{% endfor %}"
    )
    assert render(source, "us") == "[0+1]Reply:"
