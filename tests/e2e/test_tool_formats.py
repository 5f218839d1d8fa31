"""In each model's own format, a call that its template renders parses back to itself."""

import json
import random

import jsonschema
import pytest
from chat_probe import CLOCK, END, probe, save_chat_tokenizer
from test_chat_template import tokenizer_in, user
from transformers.utils.chat_template_utils import render_jinja_template

PROPERTIES = {
    "text": {"type": "string", "maxLength": 60},
    "digits": {"type": "string", "maxLength": 9},
    "count": {"type": "integer", "minimum": -5, "maximum": 99},
    "ratio": {"type": "number", "minimum": 0, "maximum": 1},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "mode": {"enum": ["fast", "slow"]},
    "items": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    "place": {"type": "object", "properties": {"x": {"type": "boolean"}}, "additionalProperties": False},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["text", "count"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "write", "description": "Writes", "parameters": PARAMETERS}}]
TOOLS.append({"type": "function", "function": CLOCK["function"] | {"parameters": {"type": "object", "properties": {}}}})
ARGUMENTS = {
    "text": 'if a < b:\n    print("é🙂", {x: [1]})',
    "digits": "007",
    "count": -2,
    "ratio": 0.5,
    "flag": False,
    "maybe": None,
    "mode": "fast",
    "items": ["a, b", "true"],
    "place": {"x": True},
}
CALLS = [["write", ARGUMENTS], ["get_time", {}]]

RAW = "{{ v if v is string else v | tojson }}"
BRACES = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def template(call: str, argument: str = "", block: str = "CALLS", start: str = "") -> str:
    """`call` writes the call `f`, with `argument` for each key `k` and value `v` in the place of ARGUMENTS."""
    call = call.replace("ARGUMENTS", "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}")
    calls = block.replace("CALLS", "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}")
    return (
        start + "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )


def invokes(prefix: str, block: str, flag: str = "") -> str:
    argument = f'<{prefix}parameter name="{{{{ k }}}}"{flag}>{RAW}</{prefix}parameter>\n'
    call = f'<{prefix}invoke name="{{{{ f.name }}}}">\nARGUMENTS</{prefix}invoke>\n'
    return template(call, argument, f"<{block}>\nCALLS</{block}>")


DSML = "\uff5cDSML\uff5c"
IS_STRING = ' string="{{ (v is string) | tojson }}"'
FUNCTION = "<function={{ f.name }}>\nARGUMENTS</function>\n"
# Each format's template, and the markers that are tokens in its models.
FORMATS = {
    "Qwen3-Coder": (
        template(f"<tool_call>\n{FUNCTION}</tool_call>\n", "<parameter={{ k }}>\n" + RAW + "{{ '\n' }}</parameter>\n"),
        [],
    ),
    "Seed": (
        template(f"<seed:tool_call>\n{FUNCTION}</seed:tool_call>", "<parameter={{ k }}>" + RAW + "</parameter>\n"),
        ["<seed:tool_call>", "</seed:tool_call>"],
    ),
    "GLM": (
        template(
            "<tool_call>{{ f.name }}ARGUMENTS</tool_call>",
            "<arg_key>{{ k }}</arg_key><arg_value>" + RAW + "</arg_value>",
        ),
        ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    ),
    "MiniMax M2": (invokes("", "minimax:tool_call"), ["<minimax:tool_call>", "</minimax:tool_call>"]),
    "DeepSeek V3.2": (invokes(DSML, f"{DSML}function_calls", IS_STRING), [DSML]),
    "DeepSeek V4": (invokes(DSML, f"{DSML}tool_calls", IS_STRING), [DSML]),
    "Glimmer": (
        template(
            "{{ '<|eom|><|start|>assistant' if not loop.first }} to={{ f.name }}<|message|><atem:function_calls>\n"
            '<atem:invoke name="{{ f.name }}">\nARGUMENTS</atem:invoke>\n</atem:function_calls>',
            '<atem:parameter name="{{ k }}">' + RAW + "</atem:parameter>\n",
        ),
        ["<|eom|>"],
    ),
    "Gemma 4": (
        template("<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>", start=BRACES),
        ["<|tool_call>", "<tool_call|>", '<|"|>'],
    ),
    "LFM2": (
        template(
            "{{ f.name }}(ARGUMENTS){{ ', ' if not loop.last }}",
            "{{ k }}={{ v | tojson if v is string else v | string | replace(\"'\", '\"') }}{{ ', ' if not loop.last }}",
            "<|tool_call_start|>[CALLS]<|tool_call_end|>",
        ),
        ["<|tool_call_start|>", "<|tool_call_end|>"],
    ),
    "Hermes": (template("<tool_call>\n{{ f | tojson }}\n</tool_call>\n"), []),
}
QUESTION = [user("Write it")]


def save_tokenizer(folder, markers: list[str]):
    tokenizer = tokenizer_in(save_chat_tokenizer(folder))
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def turn(calls: list, write=lambda arguments: arguments) -> dict:
    functions = [{"name": name, "arguments": write(arguments)} for name, arguments in calls]
    listed = [{"id": f"call0000{i}", "type": "function", "function": f} for i, f in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def render(source: str, messages: list, prompts: bool) -> str:
    options = {"tools": TOOLS, "chat_template": source, "add_generation_prompt": prompts}
    return render_jinja_template([messages], bos_token="<s>", eos_token=END, **options)[0][0]


def rendered_reply(source: str, calls: list) -> str:
    whole = render(source, [*QUESTION, turn(calls)], False)
    return whole.removeprefix(render(source, QUESTION, True)).removesuffix(END)


def splits(tokenizer, text: str) -> list[list[int]]:
    """The usual tokens, and those with random ones, or all, cut into bytes."""
    usual, chance = tokenizer.encode(text, add_special_tokens=False).ids, random.Random(1)

    def cut(token: int) -> list[int]:
        if token in tokenizer.get_added_tokens_decoder():
            return [token]
        return [tokenizer.token_to_id(byte) for byte in tokenizer.id_to_token(token)]

    shares = (0, 0.3, 0.6, 1)
    return [[part for t in usual for part in (cut(t) if chance.random() < share else [t])] for share in shares]


def parse(folder, source: str, replies: list[list[int]], **options) -> list[dict]:
    case = {"template": source, "messages": QUESTION, "tools": TOOLS} | options
    return probe(folder, [case | {"reply": reply} for reply in replies])


@pytest.mark.parametrize("name", FORMATS)
def test_a_rendered_call_parses_back_at_any_split_and_is_taken_as_history(tmp_path, name):
    source, markers = FORMATS[name]
    tokenizer = save_tokenizer(tmp_path, markers)
    for choice in ("auto", "required"):
        for result in parse(tmp_path, source, splits(tokenizer, rendered_reply(source, CALLS)), tool_choice=choice):
            assert result["text"] == render(source, QUESTION, True)
            assert (result["reply"]["calls"], result["reply"]["content"].strip()) == (CALLS, "")
            assert result.get("allowed", choice == "auto")
    results = [{"role": "tool", "tool_call_id": f"call0000{i}", "content": "Done"} for i in range(2)]
    history = [*QUESTION, turn(CALLS, json.dumps), *results]
    [again] = probe(tmp_path, [{"template": source, "messages": history, "tools": TOOLS}])
    assert again["text"] == render(source, [*QUESTION, turn(CALLS), *results], True)


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_allows_is_a_call_that_fits_the_schema(tmp_path, name):
    source, markers = FORMATS[name]
    save_tokenizer(tmp_path, markers)
    case = {"template": source, "messages": QUESTION, "tools": TOOLS, "tool_name": "write", "walks": 30}
    for walk in probe(tmp_path, [case])[0]["walks"]:
        assert walk["calls"], walk
        for called, arguments in walk["calls"]:
            assert called == "write"
            jsonschema.validate(arguments, PARAMETERS)


@pytest.mark.parametrize("name", ["Qwen3-Coder", "GLM", "Hermes"])
def test_a_call_may_begin_inside_reasoning(tmp_path, name):
    source, markers = FORMATS[name]
    tokenizer = save_tokenizer(tmp_path, markers)
    replies = splits(tokenizer, "<think>I should write." + rendered_reply(source, CALLS))
    for result in parse(tmp_path, source + "{# <think></think> #}", replies):
        assert (result["reply"]["reasoning"].strip(), result["reply"]["calls"]) == ("I should write.", CALLS)


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_off_is_no_call(tmp_path, name):
    source, markers = FORMATS[name]
    text = rendered_reply(source, CALLS[:1])
    replies = splits(save_tokenizer(tmp_path, markers), text[: text.index("007")])
    assert all(result["reply"]["calls"] == [] for result in parse(tmp_path, source, replies))
