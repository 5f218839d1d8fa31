"""What is valid for OpenAI reaches the model whole, whatever the template demands; and a prefill is continued."""

import json
import re
from pathlib import Path

import pytest
from chat_probe import CLOCK, WEATHER, probe, save_chat_tokenizer
from test_chat_template import ANALYSIS, HERMES, PLAIN, STYLES, TOOLS, ask, template_with, user
from transformers import PreTrainedTokenizerFast


def assistant(content, *calls, **fields) -> dict:
    """As the openai package dumps it."""
    nulls = dict.fromkeys(["refusal", "annotations", "audio", "function_call"])
    return {"content": content, "role": "assistant", "tool_calls": list(calls) or None} | nulls | fields


def system(content: str, role="system") -> dict:
    return {"role": role, "content": content}


def call(id: str, arguments: str) -> dict:
    return {"id": id, "function": {"arguments": arguments, "name": "get_weather"}, "type": "function"}


def result(id: str, content) -> dict:
    return {"role": "tool", "tool_call_id": id, "content": content}


def refusing(condition: str, over: str = "m in messages") -> str:
    return f"{{% for {over} %}}{{{{ raise_exception('no') if {condition} }}}}{{% endfor %}}"


CALL = "<tool_call>{{ f | tojson }}</tool_call>"
WITH_TOOLS = template_with(CALL)
TURNS = "m in messages if m.role != 'tool' and not m.tool_calls"
# Each has one of the demands, or one of the omissions, of published templates.
TEMPLATES = {
    "no system role": refusing("m.role == 'system'") + WITH_TOOLS,
    "system only first": refusing("m.role == 'system' and not loop.first") + WITH_TOOLS,
    "ignores the system": WITH_TOOLS.replace("m in messages", "m in messages if m.role != 'system'"),
    "alternates": refusing("(m.role == 'user') != (loop.index is odd)") + PLAIN,
    "alternates around calls": refusing("(m.role == 'user') != (loop.index is odd)", TURNS) + WITH_TOOLS,
    "needs a user": "{{ raise_exception('no') if 'user' not in messages | map(attribute='role') | list }}" + WITH_TOOLS,
    "adds to content": WITH_TOOLS.replace("{{ m.content }}", "{{ m.content + '.' }}"),
    "no empty answer": refusing("m.role == 'assistant' and not m.content and not m.tool_calls") + WITH_TOOLS,
    "one call": refusing("m.tool_calls | length > 1") + WITH_TOOLS,
    "shows the first call": template_with("{% if loop.first %}" + CALL + "{% endif %}"),
    "ids of nine": refusing("m.role == 'tool' and m.tool_call_id | length != 9") + WITH_TOOLS,
    "names results": refusing("m.role == 'tool' and not m.name") + WITH_TOOLS,
    "content or thinking": refusing("m.tool_calls and m.content and m.thinking") + WITH_TOOLS,
    "no markers": refusing("'<|channel|>' in m.content") + WITH_TOOLS,
    "describes tools": "{% for t in tools %}{{ '' + t.function.description }}"
    "{% for p in t.function.parameters.properties.values() %}{{ p.type + p.description }}{% endfor %}{% endfor %}"
    + WITH_TOOLS,
}
ODD = {"function": {"name": "f", "description": None, "parameters": {"properties": {"part9": {"type": ["null"]}}}}}
FIRST, SECOND = call("call_0123456789", '{"city": "part2"}'), call("b", '{"city": "part3"}')
CONVERSATIONS = [
    ([system("part0"), user("part1")], []),
    ([system("part0")], [WEATHER]),
    ([system("part0", "developer"), system("part1"), assistant("part2"), user("part3"), system("part4")], []),
    ([user("part0"), user("part1"), assistant("part2"), assistant(None, refusal="part3"), user("part4")], []),
    ([user("part0"), assistant("", reasoning_content="Hm"), user("part1")], [CLOCK, ODD]),
    ([user("part1"), assistant("part2 <|channel|>"), user("part3")], []),
    ([system("part0"), user("part1"), assistant(None, FIRST), result(FIRST["id"], "part3"), user("part4")], TOOLS),
    ([user("part1"), assistant("Wait.", FIRST, reasoning_content="Hm"), result(FIRST["id"], None)], TOOLS),
    ([user("part1"), assistant(None, FIRST, SECOND), result("b", "part4"), result(FIRST["id"], "part5")], TOOLS),
    ([user("part1"), assistant(None, call("a", "{part2")), result("a", "part3")], []),
    ([user("part1"), assistant(None, function_call=SECOND["function"]), system("part4", "function")], TOOLS),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory) -> Path:
    return save_chat_tokenizer(tmp_path_factory.mktemp("chat"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_part_of_a_valid_request_is_in_the_prompt(folder, name):
    cases = [{"template": TEMPLATES[name], "messages": messages, "tools": tools} for messages, tools in CONVERSATIONS]
    for conversation, prompt in zip(CONVERSATIONS, probe(folder, cases), strict=True):
        parts = set(re.findall(r"part\d", json.dumps(conversation)))
        assert set(re.findall(r"part\d", prompt.get("text", ""))) == parts, (conversation, prompt.get("error"))


def test_only_what_the_template_needs_is_changed(folder):
    def turns(name: str, index: int) -> list[str]:
        messages, tools = CONVERSATIONS[index]
        text = ask(folder, TEMPLATES[name], messages, tools=tools)["text"].replace("<|im_end|>", "")
        return re.sub(r"<tool_call>.*?(part\d).*?</tool_call>", r"(\1)", text).split("<|im_start|>")[1:-1]

    assert turns("no system role", 0) == ["user\npart0\n\npart1"]
    asked, first, second = "user\npart1", "tool\npart5", "tool\npart4"
    assert turns("one call", 8) == [asked, "assistant\n(part2)", first, "assistant\n(part3)", second]
    assert turns("ids of nine", 8) == [asked, "assistant\n(part2)(part3)", second, first]
    assert turns("system only first", 2) == ["system\npart0\n\npart1", "assistant\npart2", "user\npart3", "user\npart4"]
    assert (
        "Hm\n\nWait."
        in ask(
            folder, TEMPLATES["content or thinking"] + "{{ messages[1].thinking }}", CONVERSATIONS[7][0], tools=TOOLS
        )["text"]
    )


def test_a_refusal_that_nothing_avoids_is_the_templates_own(folder):
    assert "refuses this conversation: no" in ask(folder, refusing("m.content == 'Hello'") + PLAIN)["error"]


def test_a_template_gets_the_nearest_reasoning_effort_that_it_accepts(folder):
    check = "{{ raise_exception('no') if reasoning_effort | default('low') not in ['low', 'high'] }}"
    template = check + "{{ reasoning_effort }} {{ enable_thinking }}"
    texts = [ask(folder, template, effort=level)["text"] for level in ["none", "minimal", "medium", "xhigh"]]
    assert texts == ["low False", "low True", "high True", "high True"]


def test_a_prefill_gives_the_prompt_of_transformers(folder):
    framed = "{{ '<think>\\n' + m.reasoning_content | default('') + '\\n</think>\\n\\n' if m.role == 'assistant' }}"
    opening = "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    library = PreTrainedTokenizerFast.from_pretrained(folder)
    for template in [PLAIN + opening, PLAIN.replace("{{ m.content }}", framed + "{{ m.content }}") + opening]:
        for fields in [{}, {"reasoning_content": "Hm"}]:
            messages = [user("Hello"), {"role": "assistant", "content": "It is "} | fields]
            expected = library.apply_chat_template(messages, chat_template=template, continue_final_message=True)
            ours = ask(folder, template, messages, reply=" <think>3")
            assert ours["tokens"] == expected["input_ids"]
            assert ours["reply"] == {"content": " <think>3", "reasoning": "", "calls": []}


def test_reasoning_is_continued_and_an_open_thought_is_closed_before_content(folder):
    thinking = [user("Hello"), assistant("", reasoning_content="Hm")]
    ours = ask(folder, HERMES, thinking, reply=" yes</think>\n\nNo")
    assert ours["text"].endswith("assistant<think>\nHm") and ours["reply"]["reasoning"] == " yes"
    assert ours["reply"]["content"] == "No"
    answering = [user("Hello"), assistant("It", reasoning_content="Hm")]
    assert ask(folder, HERMES + "<think>\n\n", answering)["text"].endswith("<think>\nHm\n</think>\n\nIt")
    ours = ask(folder, STYLES["harmony"][0], answering, reply=" is")
    assert ours["text"].endswith(ANALYSIS.replace("Hm.", "Hm") + "<|channel|>final<|message|>It")
    assert ours["reply"]["content"] == " is"


def test_a_schema_holds_for_the_prefill_and_the_rest_together(folder):
    schema = {"properties": {"a": {"enum": [10, 11, 20]}}, "required": ["a"]}
    for template in [HERMES, STYLES["harmony"][0]]:
        walks = ask(folder, template, [user("Hello"), assistant('{"a": 1')], schema=schema, walks=20)["walks"]
        assert {json.loads('{"a": 1' + walk["content"])["a"] for walk in walks} == {10, 11}
    assert "not the start of" in ask(folder, HERMES, [user("Hello"), assistant('{"b"')], schema=schema)["error"]


@pytest.mark.parametrize("style", STYLES)
def test_a_required_call_follows_a_prefill(folder, style):
    messages = [user("Hello"), assistant("Let me see.")]
    walks = ask(folder, STYLES[style][0], messages, tools=TOOLS, tool_choice="required", walks=3)["walks"]
    assert all(walk["calls"] and not walk["content"].strip() for walk in walks)
