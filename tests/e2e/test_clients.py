"""Client libraries and agent frameworks drive the server as they would their makers'."""

import anthropic
import openai
import pydantic
import pytest
from serving import Server
from test_serve_chat import save_scripted_model
from tool_loops import ASKED, CITY, CLAUDE, FUNCTION, GPT, LOOPS, settings

# The prompt is padded to a length that tells the scripted model what the conversation held.
TEMPLATE = (
    "{% set text %}{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}{% endset %}"
    "{% set has_result = '\"Oslo\"}}</tool_call>tool: 21 degrees in Oslo' in text %}{# <think></think> #}"
    "{{ text }}{{ '.' * ((1500 if not tools else 1300 if has_result else 1100) - text | length) }}"
)
SCRIPT = {
    1100: '<think>Hm.</think><tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>',
    1300: "<think>So.</think>It is warm.",
    1500: '<think>Well.</think>{"city": "Oslo"}',
}


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def server(shared_hotrow, tmp_path_factory):
    model = save_scripted_model(tmp_path_factory.mktemp("models") / "model.gguf", TEMPLATE, SCRIPT)
    with Server(shared_hotrow, "-m", model) as running:
        yield running


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(**settings(server.url), max_retries=0).messages


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", LOOPS)
def test_a_tool_loop_ends_with_the_answer(server, client, stream):
    assert LOOPS[client](server.url, stream) == "It is warm."


def test_responses_give_reasoning_structured_output_and_counts(server):
    api = server.client.responses
    response = api.parse(model=GPT, input="Where?", text_format=Place)
    assert response.output_parsed == Place(city="Oslo") and response.output[0].content[0].text == "Well."
    assert response.usage.input_tokens == api.input_tokens.count(model=GPT, input="Where?").input_tokens == 1500
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    cut = api.create(model=GPT, input="Where?", max_output_tokens=24)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", '{"ci')
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        api.create(model=GPT, input="Where?", previous_response_id=response.id)


def test_messages_give_thinking_structured_output_stops_and_counts(claude):
    request = {"model": CLAUDE, "messages": [ASKED], "thinking": {"type": "adaptive"}}
    message = claude.parse(max_tokens=100, output_format=Place, **request)
    assert message.parsed_output == Place(city="Oslo") and message.content[0].thinking == "Well."
    counted = claude.count_tokens(**request).input_tokens
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens == 1500
    stopped = claude.create(max_tokens=100, stop_sequences=["Oslo"], **request)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Oslo")
    assert claude.create(max_tokens=9, **request).stop_reason == "max_tokens"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        claude.create(max_tokens=9, **request | {"system": "long " * 1000})
    assert refusal.value.body["error"]["type"] == "invalid_request_error"


def test_arguments_are_streamed_as_they_come(server):
    tools = [{"type": "function", "function": FUNCTION | {"parameters": CITY}}]
    events = server("/v1/chat/completions", {"messages": [ASKED], "tools": tools, "stream": True}).events
    pieces = [call["function"] for event in events for call in event["choices"][0]["delta"].get("tool_calls", [])]
    assert pieces[0]["name"] == "get_weather" and len(pieces) > 2
    assert "".join(piece["arguments"] for piece in pieces) == '{"city": "Oslo"}'


def test_a_call_that_is_cut_off_is_never_given_as_whole(server, claude):
    tools = [FUNCTION | {"type": "function", "parameters": CITY}]
    request = {"input": [ASKED], "tools": tools, "max_output_tokens": 76}
    events = server("/v1/responses", request | {"stream": True}).events
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert any(event["type"] == "response.function_call_arguments.delta" for event in events)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    for items in (done, server("/v1/responses", request).json["output"]):
        assert [item["type"] for item in items] == ["reasoning", "message"]
    message = claude.create(model=CLAUDE, max_tokens=76, messages=[ASKED], tools=[FUNCTION | {"input_schema": CITY}])
    assert (message.stop_reason, [block.type for block in message.content]) == ("max_tokens", ["text"])
