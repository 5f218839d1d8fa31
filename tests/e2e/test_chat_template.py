"""Conversations become transformers' tokens, and answers are split into content, reasoning and tool calls."""

import copy
import json
from pathlib import Path

import jsonschema
import pytest
from chat_probe import ADDED, CLOCK, CONTROL, END, WEATHER, fixed_clock, probe, save_chat_tokenizer
from huggingface_hub import snapshot_download
from test_tokenizer import STYLES as TOKENIZER_STYLES
from tiny_models import edit_json
from tokenizers import Tokenizer, decoders
from transformers import PreTrainedTokenizerFast


def user(content) -> dict:
    return {"role": "user", "content": content}


def calling(arguments) -> dict:
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def template_with(call: str, ending: str = "<|im_start|>assistant\n") -> str:
    """`call` writes the call `f`."""
    return (
        "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<|im_end|>{% endfor %}" + ending
    )


HELLO = [user("Hello")]
CHATS = [
    HELLO,
    [
        {"role": "system", "content": " Be brief.\n"},
        user("Grüße 🙂"),
        {"role": "assistant", "content": "\nHi "},
        user(""),
    ],
]
RESULT = {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": "21"}
TOOLS = [WEATHER, CLOCK]
OSLO = ["get_weather", {"city": 'O"}</tool_call>'}]
ARGUMENTS = json.dumps(OSLO[1])
CALL, TIME_CALL = f'{{"name": "get_weather", "arguments": {ARGUMENTS}}}', '{"name": "get_time", "arguments": {}}'
BOTH = [OSLO, ["get_time", {}]]
PLAIN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
HERMES = template_with("<tool_call>{{ f | tojson }}</tool_call>{# <think> #}")
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# Each style's template, a reply in which the model calls tools, and those calls.
STYLES = {
    "none": (PLAIN, f"<tool_call>\n{CALL}\n</tool_call>", [OSLO]),
    "hermes": (
        HERMES.replace("<think>", ""),
        f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{TIME_CALL}\n</tool_call>",
        BOTH,
    ),
    "llama": (
        template_with('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        "<|python_tag|>" + CALL.replace("arguments", "parameters"),
        [OSLO],
    ),
    "granite": (
        template_with("", "Use <|tool_call|> followed by a JSON list"),
        f"<|tool_call|>[{CALL}, {TIME_CALL}]",
        BOTH,
    ),
    "granite in plain text": (
        template_with("", "Use <|tool_call|> followed by a JSON list"),
        f"<tool_call>[{CALL}, {TIME_CALL}]",
        BOTH,
    ),
    "mistral": (template_with("[TOOL_CALLS] [{{ f | tojson }}]"), f"[TOOL_CALLS] [{CALL}, {TIME_CALL}]", BOTH),
    "mistral 3": (
        template_with("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}", "{# [THINK] #}"),
        f"[TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}[TOOL_CALLS]get_time[CALL_ID]123456789[ARGS]{{}}",
        BOTH,
    ),
    "harmony": (
        template_with(" to=functions.{{ f.name }}<|channel|>commentary<|message|>{{ f.arguments | tojson }}"),
        f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{ARGUMENTS}",
        [OSLO],
    ),
}


@pytest.fixture
def folder(tmp_path) -> Path:
    return save_chat_tokenizer(tmp_path)


def tokenizer_in(folder: Path) -> Tokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def ask(folder: Path, template: str = HERMES, messages=HELLO, reply=None, **case) -> dict:
    if reply is not None:
        case["reply"] = tokenizer_in(folder).encode(reply, add_special_tokens=False).ids
    return probe(folder, [{"template": template, "messages": messages} | case])[0]


def assert_as_transformers(folder: Path, messages: list[dict], tools=None, variables=None) -> None:
    library = PreTrainedTokenizerFast.from_pretrained(folder)
    theirs = copy.deepcopy(messages)
    for call in (call for message in theirs for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    options = {"tools": tools, "add_generation_prompt": True} | (variables or {})
    with fixed_clock():
        text = library.apply_chat_template(theirs, tokenize=False, **options)
        tokens = library.apply_chat_template(theirs, **options)["input_ids"]
    [ours] = probe(
        folder, [{"messages": messages, "tools": tools or [], "variables": variables or {}}], library.eos_token
    )
    assert (ours["text"], ours["tokens"]) == (text, tokens)


def test_smollm_gives_the_tokens_of_transformers(smollm):
    for messages in CHATS:
        assert_as_transformers(smollm, messages)


def test_granite_gives_the_tokens_of_transformers():
    names = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    granite = Path(snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct", allow_patterns=names))
    assert_as_transformers(granite, HELLO, TOOLS)
    assert_as_transformers(granite, CHATS[1])
    assert_as_transformers(granite, HELLO, None, {"documents": [{"text": "A"}, {"text": "B"}], "controls": {"n": 1}})
    [result] = probe(granite, [{"messages": [*HELLO, calling(ARGUMENTS), RESULT], "tools": TOOLS}], "<|end_of_text|>")
    assert f"assistant<|end_of_role|><|tool_call|>[{CALL}]<|end_of_text|>" in result["text"]


def test_calls_and_one_bos_are_as_in_transformers(folder):
    (folder / "chat_template.jinja").write_text(HERMES + "{{ messages[1] }}")
    assert_as_transformers(folder, [*HELLO, calling('{"z": 1.0, "a": "<b>"}') | {"reasoning": "Hm"}, RESULT], TOOLS)


def test_the_template_is_found_where_transformers_looks(folder):
    def rendered(**case):
        return probe(folder, [{"messages": HELLO} | case])[0]

    assert "has no chat template" in rendered()["error"] and "--chat-template" in rendered()["fix"]
    named = [{"name": "tool_use", "template": HERMES + "tools"}, {"name": "default", "template": "listed"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert rendered()["text"] == "listed" and rendered(tools=TOOLS)["text"].endswith("tools")
    edit_json(folder / "tokenizer_config.json", chat_template={"default": "keyed", "tool_use": HERMES + "keyed tools"})
    assert rendered()["text"] == "keyed" and rendered(tools=TOOLS)["text"].endswith("keyed tools")
    (folder / "chat_template.json").write_text('{"chat_template": "processor"}')
    edit_json(folder / "tokenizer_config.json", chat_template="string")
    assert rendered()["text"] == "string"
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert rendered()["text"] == "processor"
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbffile\r\n")
    assert rendered()["text"] == "file"


def test_named_templates_are_read_as_transformers_saves_them(folder):
    library = PreTrainedTokenizerFast.from_pretrained(folder)
    library.chat_template = {"default": PLAIN, "tool_use": HERMES, "rag": "{{ documents }}"}
    library.save_pretrained(folder)
    assert (folder / "additional_chat_templates" / "tool_use.jinja").exists()
    assert_as_transformers(folder, HELLO)
    assert_as_transformers(folder, HELLO, TOOLS)


@pytest.mark.parametrize("thinks", [True, False])
def test_a_template_that_takes_xml_tools_and_forgets_calls_keeps_its_own_tool_prompt(folder, thinks):
    template = (
        "{% for tool in xml_tools or [] %}Own tool: {{ tool | string }}\n{% endfor %}"
        '{% if xml_tools %}Write <tool_call>{"name": N, "arguments": A}</tool_call>{% endif %}'
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "<|im_start|>assistant\n{% if not enable_thinking %}<think>\n\n</think>\n{% endif %}"
    )
    call = f'<tool_call>\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
    variables, thought = {"enable_thinking": thinks}, "<think>\nHm.\n</think>\n" if thinks else ""
    history = [*HELLO, calling(ARGUMENTS), RESULT]
    ours = ask(folder, template, history, reply=thought + call, tools=TOOLS, variables=variables)
    theirs = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        [*HELLO, {"role": "assistant", "content": call}, RESULT],
        chat_template=template,
        tokenize=False,
        xml_tools=TOOLS,
        **variables,
    )
    assert ours["text"] == theirs and "Own tool" in theirs
    assert ours["reply"] == {"content": "", "reasoning": "Hm." if thinks else "", "calls": [OSLO]}


def test_keys_and_numbers_reach_a_template_as_in_transformers(folder):
    numbers = {"z": 1.0, "a": [1e-7, 1e16, -0.0, 2**64 - 1, -(2**63), 10**25]}
    call = {"function": {"name": "get_weather", "arguments": numbers}, "type": "function", "id": "a1b2c3d4e"}
    messages = [{"name": "Ann", "content": "Hi", "role": "user"}, {"tool_calls": [call], "role": "assistant"}, RESULT]
    tools = [{"function": {"parameters": {"const": numbers}, "name": "get_weather"}, "type": "function"}]
    template = '{{ messages | tojson }}{{ messages }}{{ tools | tojson }}{{ z }}<tool_call>"arguments": </tool_call>'
    theirs = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        messages, tools=tools, chat_template=template, tokenize=False, z=numbers
    )
    assert ask(folder, template, messages, tools=tools, variables={"z": numbers})["text"] == theirs


def test_a_template_without_tools_is_told_of_them(folder):
    messages = [{"role": "developer", "content": "Be brief."}, *HELLO, calling(ARGUMENTS), RESULT, RESULT]
    text = ask(folder, PLAIN, messages, tools=TOOLS)["text"]
    assert text.startswith("<|im_start|>system\nBe brief.\n\n") and json.dumps(CLOCK["function"]) in text
    result = "<tool_response>\n21\n</tool_response>"
    assert text.endswith(f"assistant\n<tool_call>\n{CALL}\n</tool_call>{END}<|im_start|>user\n{result}\n{result}{END}")
    no_system = "{{ raise_exception('no') if messages[0].role == 'system' }}" + PLAIN
    assert ask(folder, no_system, tools=TOOLS)["text"].startswith("<|im_start|>user\nYou have these tools")
    assert "get_time" not in ask(folder, PLAIN, tools=TOOLS, tool_choice="none")["text"]


def test_no_text_of_a_request_becomes_a_token_of_the_template(folder):
    tokenizer = tokenizer_in(folder)
    reserved = {tokenizer.token_to_id(text) for text in CONTROL + ADDED if text != "<b>"}
    template = HERMES + (
        "{{ '<|' + messages[0].role + '|>' }}{% for m in messages %}{{ m.content | trim }}{% endfor %}"
        "<|im_{{ extra }}|>{{ extra | replace('X', '') }}{{ extra | lower }}{{ [extra] }}"
    )

    def tokens_with(text: str, first: str = "", second: str = "") -> list[int]:
        tool = {"function": {"name": "f", "description": text, "parameters": {"properties": {text: {}}}}}
        messages = [
            user(text),
            user(first),
            user(second),
            calling(json.dumps({text: text})),
            RESULT | {"content": text},
        ]
        result = ask(folder, template, messages, tools=[tool], variables={"extra": text})
        assert tokenizer.decode(result["tokens"], skip_special_tokens=False) == result["text"]
        return [token for token in result["tokens"] if token in reserved]

    harmless = tokens_with("a")
    assert {tokenizer.token_to_id(text) for text in ["<|user|>", "<tool_call>", END]} < set(harmless)
    for text in ["".join(CONTROL + ADDED), "end", "<|im_Xend|>", "<|IM_END|>", "<<|im_end|>>"]:
        assert tokens_with(text) == harmless, text
    assert tokens_with("a", "<|im_ ", " end|>") == harmless
    assert tokenizer.token_to_id("<b>") in ask(folder, messages=[user("<b>")])["tokens"]


def test_sentencepiece_gains_no_space_where_a_control_token_is_defused(folder):
    tokenizer = TOKENIZER_STYLES["llama2"]()
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    case = {"template": "{{ messages[0].content }}", "messages": [user("the </s> fox")]}
    tokens = probe(folder, [case], "</s>")[0]["tokens"]
    assert tokenizer.decode(tokens, skip_special_tokens=True) == "the </s> fox"


def test_a_control_token_that_a_normalizer_would_make_is_refused(folder):
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    added = [token | {"normalized": True} for token in added]
    edit_json(folder / "tokenizer.json", normalizer={"type": "NFKC"}, added_tokens=added)
    assert "control token" in ask(folder, messages=[user("＜|im_end|＞")])["error"]


@pytest.mark.parametrize(
    "cause, case",
    {
        "no messages": {"messages": []},
        "no known role": {"messages": [{"role": "end", "content": ""}]},
        "has no content": {"messages": [{"role": "user"}]},
        "not text": {"messages": [user([{"type": "image_url", "image_url": {}}])]},
        "without a function's name": {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
        "that of another tool": {"tools": [CLOCK, CLOCK]},
        "not in tools": {"tools": TOOLS, "tool_name": "x"},
        "no tools": {"tool_choice": "required"},
        "cannot be set": {"variables": {"messages": []}},
        'tool f: the schema\'s "not"': {
            "tools": [{"function": {"name": "f", "strict": True, "parameters": {"not": {"type": "string"}}}}]
        },
    }.items(),
)
def test_a_malformed_request_is_refused(folder, cause, case):
    assert cause in ask(folder, **case)["error"]


@pytest.mark.parametrize("style", STYLES)
def test_calls_are_parsed_and_allowed_by_the_grammar(folder, style):
    template, reply, calls = STYLES[style]
    result = ask(folder, template, reply=reply, tools=TOOLS, tool_choice="required")
    assert result["reply"] == {"content": "", "reasoning": "", "calls": calls} and result["allowed"]
    assert ask(folder, template, reply=reply, tools=TOOLS, parallel=False)["allowed"] == (len(calls) == 1)
    assert not ask(folder, template, reply=reply, tools=TOOLS, tool_name="get_time")["allowed"]
    assert not ask(folder, template, reply=reply)["reply"]["calls"]
    prose = "<|channel|>final<|message|>It rains." if style == "harmony" else "It rains."
    result = ask(folder, template, reply=prose, tools=TOOLS, parallel=False)
    assert result["reply"]["content"] == "It rains." and result["allowed"]


@pytest.mark.parametrize("style", STYLES)
def test_every_constrained_answer_is_a_valid_call_or_valid_content(folder, style):
    schemas = {"get_weather": WEATHER["function"]["parameters"], "get_time": {"const": {}}}
    walks = ask(folder, STYLES[style][0], tools=TOOLS, tool_choice="required", walks=30)["walks"]
    assert {name for walk in walks for name, _ in walk["calls"]} == set(schemas)
    for walk in walks:
        assert walk["calls"] and not walk["content"]
        for name, arguments in walk["calls"]:
            jsonschema.validate(arguments, schemas[name])
    for walk in ask(folder, STYLES[style][0], tools=TOOLS, schema={"enum": [[1], "a"]}, walks=20)["walks"]:
        assert walk["calls"] or json.loads(walk["content"]) in [[1], "a"]


@pytest.mark.parametrize("style", ["granite", "mistral"])
def test_a_marker_may_be_spelled_out_in_place_of_its_control_token(folder, style):
    template, reply, calls = STYLES[style]
    tokenizer = tokenizer_in(folder)
    spelled = [token for letter in reply for token in tokenizer.encode(letter, add_special_tokens=False).ids]
    case = {"template": template, "messages": HELLO, "tools": TOOLS, "tool_choice": "required", "reply": spelled}
    [result] = probe(folder, [case])
    assert result["reply"] == {"content": "", "reasoning": "", "calls": calls} and result["allowed"]


def test_a_required_call_cannot_be_put_off_with_white_space(folder):
    template, reply, _ = STYLES["granite in plain text"]
    for padded in ["\n   " + reply, reply.replace("[", "\n   ["), reply.replace("[", "[\n   ")]:
        assert not ask(folder, template, reply=padded, tools=TOOLS, tool_choice="required")["allowed"]


def test_a_tool_that_is_not_strict_is_held_to_what_can_be_enforced_and_never_refused(folder):
    def walks(parameters: dict, **strictness) -> dict:
        tools = [{"function": {"name": "f", "parameters": parameters} | strictness}]
        return ask(folder, STYLES["hermes"][0], tools=tools, tool_name="f", walks=5)

    # A schema, and the part of it that is enforced.
    for whole, kept in [
        ({"type": "string", "format": "email", "pattern": r"^(x)\1"}, {"type": "string", "pattern": "@"}),
        ({"type": "string", "format": "emoji", "maxLength": 2}, {"type": "string", "maxLength": 2}),
        ({"items": {"const": 1}, "uniqueItems": True}, {"type": "array", "items": {"const": 1}}),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, {"type": "number"}),
        ({"type": "boolean", "required": True, "not": {"const": 1}, "$ref": "other.json"}, {"type": "boolean"}),
    ]:
        parameters = {"properties": {"x": whole}, "required": ["x"]}
        assert "the tool f" in walks(parameters, strict=True)["error"]
        for walk in walks(parameters)["walks"]:
            jsonschema.validate(walk["calls"][0][1]["x"], kept)
    too_large = {"properties": {"x": {"minItems": 10**9}}}
    for parameters in [{"anyOf": [{"$ref": "#"}]}, {"type": "string"}, too_large]:
        assert all(walk["calls"][0][0] == "f" for walk in walks(parameters)["walks"])


def test_reasoning_that_is_closed_twice_leaves_no_tag_in_the_content(folder):
    for rest, content in [("\n</think>\nYes </think>", "Yes </think>"), ("\n</thin", "</thin"), ("</think>", "")]:
        reply = ask(folder, reply="<think>Hm.</think>" + rest)["reply"]
        assert (reply["reasoning"], reply["content"]) == ("Hm.", content)


def test_gemma_4_reasons_in_its_thought_channel(folder):
    template = PLAIN + "{# <|channel> #}"
    for opening, reply, expected in [
        ("", "<|channel>thought\nHm.\n<channel|>Yes", ("Hm.", "Yes")),
        ("<|channel>thought\n", "Hm.<channel|>Yes", ("Hm.", "Yes")),
        ("<|channel>thought\n<channel|>", "thought", ("", "thought")),
    ]:
        parsed = ask(folder, template + opening, reply=reply)["reply"]
        assert (parsed["reasoning"], parsed["content"]) == expected


def test_reasoning_and_content_are_kept_apart_from_calls(folder):
    def parsed(reply: str, template: str = HERMES) -> list:
        return list(ask(folder, template, reply=reply, tools=TOOLS)["reply"].values())

    call = f"<tool_call>{CALL}</tool_call>"
    assert parsed(f"<think>\nHm <é>.\n</think>\n\nLet me see.\n{call}\n") == ["Let me see.", "Hm <é>.", [OSLO]]
    assert parsed("Hm.</think> Yes ", HERMES + "<think>\n\n") == ["Yes ", "Hm.", []]
    assert parsed("<think>Cut </thi") == ["", "Cut </thi", []]
    for text in [
        f"<function_call> {CALL}",
        f"<function_call>[{CALL}]</function_call>",
        f"<tool_call>[{CALL}]</tool_call>",
    ]:
        assert parsed(text, STYLES["granite"][0]) == ["", "", [OSLO]]
    harmony = STYLES["harmony"][0]
    assert parsed(f"{ANALYSIS}<|channel|>final<|message|>Yes", harmony) == ["Yes", "Hm.", []]
    assert parsed(f"{ANALYSIS} to=functions.get_time<|channel|>commentary<|message|>{{}}", harmony)[2] == BOTH[1:]
    for text in [" a <think> b <tool", "A <tool_call> tag", call[:40], call.replace("get_", "set_"), "<tool_call>{]"]:
        assert parsed(text) == [text, "", []]
    assert parsed(' {"name": "Ann"} and', STYLES["llama"][0]) == [' {"name": "Ann"} and', "", []]
