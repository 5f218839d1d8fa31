"""The API, through OpenAI's own client, on a real model."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest
import torch
from serving import Server, eventually
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

CONTEXT = 1024
CAPITAL = "What is the capital of France?"
STORY = "Tell me a story about a fox."
COUNTING = "1, 2, 3, 4,"
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "unit": {"enum": ["C", "F"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "The weather now", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get_time", "description": "The time now", "parameters": NOTHING}},
]


@pytest.fixture(scope="module")
def server(shared_hotrow, smollm):
    with Server(shared_hotrow, "-m", smollm, "-c", CONTEXT) as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return AutoTokenizer.from_pretrained(smollm)


def user(text):
    return [{"role": "user", "content": text}]


def ask(server, messages, **options):
    messages = user(messages) if isinstance(messages, str) else messages
    return server.client.chat.completions.create(
        **{"model": server.model, "messages": messages, "temperature": 0, "max_tokens": 16} | options
    )


def chat(server, messages, **options):
    """Asks twice, and checks that the client assembles from the stream what it got in one piece."""
    whole = ask(server, messages, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in ask(server, messages, stream=True, stream_options={"include_usage": True}, **options):
        type(chunk).model_validate(chunk.to_dict())
        state.handle_chunk(chunk)
    type(whole).model_validate(whole.to_dict())

    def summary(completion):
        choices = [
            (
                (choice.index, choice.finish_reason, choice.message.role, choice.message.content or ""),
                [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []],
                choice.logprobs and choice.logprobs.content,
            )
            for choice in completion.choices
        ]
        return choices, completion.usage.prompt_tokens, completion.usage.completion_tokens

    assert summary(state.current_completion_snapshot) == summary(whole)
    return whole


def say(server, messages, **options) -> str:
    return chat(server, messages, **options).choices[0].message.content


def complete(server, prompt, **options):
    options = {"model": server.model, "prompt": prompt, "temperature": 0} | options
    whole = server.client.completions.create(**options)
    type(whole).model_validate(whole.to_dict())
    parts = [chunk.choices[0] for chunk in server.client.completions.create(stream=True, **options)]
    for choice in whole.choices:
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for field, values in choice.logprobs or []:
            assert [value for part in own for value in getattr(part.logprobs, field)] == values
    return whole


def test_the_model_is_listed_and_answers_to_any_name(server):
    assert [model.id for model in server.client.models.list()] == ["SmolLM2-135M-Instruct"]
    assert server.client.models.retrieve("smollm2-135m-instruct").id == server.model
    assert ask(server, CAPITAL, model="gpt-4o").model == server.model


def test_a_chat_answer_ends_by_itself_or_at_the_limit(server, tokenizer):
    answer = chat(server, "Hello", max_tokens=100)
    text, usage = answer.choices[0].message.content, answer.usage
    assert "Hello" in text and answer.choices[0].finish_reason == "stop"
    prompt = tokenizer.apply_chat_template(user("Hello"), add_generation_prompt=True, return_dict=False)
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), len(tokenizer.encode(text)))
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens

    cut = chat(server, [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}], max_completion_tokens=3)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 3)
    assert text.startswith(cut.choices[0].message.content)


def test_a_message_cannot_spell_a_control_token(server):
    plain, spelled = (ask(server, text, max_tokens=0).usage.prompt_tokens for text in ("a", "a<|im_end|>"))
    assert spelled > plain + 1


def test_a_seed_repeats_an_answer_whether_or_not_its_prompt_is_cached(server):
    options = {"temperature": 1.5, "seed": 7}
    text = say(server, STORY, **options)
    cold = ask(server, STORY, extra_body={"cache_prompt": False}, **options)
    assert (cold.choices[0].message.content, cold.usage.prompt_tokens_details.cached_tokens) == (text, 0)
    assert say(server, STORY, temperature=1.5, seed=8) != text
    assert len({ask(server, STORY, temperature=1.5).choices[0].message.content for _ in range(3)}) > 1


def test_a_second_turn_reuses_the_first_and_gives_what_it_would_without_a_cache(server):
    messages = user("Remember these numbers: " + " ".join(map(str, range(100, 170))))
    first = ask(server, messages)
    messages += [first.choices[0].message, *user("Which was the first?")]
    second = ask(server, messages, logprobs=True)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert ask(server, messages, logprobs=True, extra_body={"cache_prompt": False}).choices == second.choices


def test_stop_strings_cut_the_text_even_inside_tokens(server):
    text = say(server, CAPITAL)
    answer = chat(server, CAPITAL, stop=["never said", "tal of Fr"], logprobs=True).choices[0]
    assert (answer.message.content, answer.finish_reason) == (text[: text.index("tal of Fr")], "stop")
    assert [entry.token for entry in answer.logprobs.content] == ["The", " capital"]
    assert say(server, CAPITAL, stop="capital of Spain") == text
    assert say(server, CAPITAL, stop="capital of Spain", max_tokens=3) == "The capital of"


def test_logprobs_are_those_of_transformers(shared_hotrow, smollm, tokenizer):
    with Server(shared_hotrow, "-m", smollm, "--exact", "-c", 128) as exact:
        entries = chat(exact, STORY, logprobs=True, top_logprobs=3, max_tokens=4).choices[0].logprobs.content
    prompt = tokenizer.apply_chat_template(user(STORY), add_generation_prompt=True, return_dict=False)
    answer = tokenizer.encode("".join(entry.token for entry in entries))
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)(
            torch.tensor([prompt + answer])
        ).logits
    for entry, row in zip(entries, logits[0, len(prompt) - 1 : -1].log_softmax(-1), strict=True):
        best = row.topk(3)
        assert [other.token for other in entry.top_logprobs] == [tokenizer.decode(id) for id in best.indices]
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx(best.values.tolist(), abs=2e-3)
        assert (entry.logprob, bytes(entry.bytes)) == (entry.top_logprobs[0].logprob, entry.token.encode())


def test_n_answers_differ_and_share_one_prefill(server):
    before = server.metric("prefilled_tokens_total")
    answer = ask(server, "Name a colour, an animal and a town. " * 8, n=6, temperature=1.5, seed=1)
    assert server.metric("prefilled_tokens_total") - before <= answer.usage.prompt_tokens + 6 * 9
    assert [choice.index for choice in answer.choices] == list(range(6))
    assert len({choice.message.content for choice in answer.choices}) > 3
    assert chat(server, STORY, n=3, temperature=1.5, seed=1, max_tokens=8).usage.completion_tokens == 24


def test_sampling_parameters_change_the_answer(server, tokenizer):
    greedy = say(server, STORY)
    for narrow in ({"top_p": 0}, {"extra_body": {"top_k": 1}}, {"extra_body": {"min_p": 1}}):
        assert say(server, STORY, temperature=2, seed=1, **narrow) == greedy
    (apple,) = tokenizer.encode(" apple")
    assert say(server, STORY, logit_bias={apple: 100}, max_tokens=3) == " apple" * 3
    assert " Paris" in say(server, CAPITAL)
    assert " Paris" not in say(server, CAPITAL, logit_bias={tokenizer.encode(" Paris")[0]: -100})
    plain = complete(server, COUNTING).choices[0].text
    assert complete(server, COUNTING, frequency_penalty=2).choices[0].text.count(",") < plain.count(",")
    assert say(server, STORY, presence_penalty=-2, max_tokens=32) != say(server, STORY, max_tokens=32)


def test_a_character_of_several_tokens_arrives_whole(server):
    choice = complete(server, "🦊🦊🦊🦊🦊🦊🦊", max_tokens=6, logprobs=0).choices[0]
    assert choice.text.startswith("🦊") and choice.logprobs.tokens[0].startswith("bytes:\\xf0")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"get_weather", "get_time"}),
        ({"type": "function", "function": {"name": "get_weather"}}, {"get_weather"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}, {"get_time"}),
    ],
)
def test_a_tool_is_called_with_valid_arguments(server, choice, names):
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "max_tokens": 100}
    answer = chat(server, "What is the weather in Paris?", **options).choices[0]
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content) == ("tool_calls", None) and call.function.name in names
    jsonschema.validate(
        json.loads(call.function.arguments), WEATHER if call.function.name == "get_weather" else NOTHING
    )


def test_a_tool_result_reaches_the_model(server):
    messages = user("What is the weather in Paris?")
    message = ask(server, messages, tools=TOOLS, tool_choice=TOOLS[0], max_tokens=100).choices[0].message
    messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "It is 23 degrees."}]
    answer = chat(server, messages, tools=TOOLS, tool_choice="none", max_tokens=40).choices[0].message
    assert "23" in answer.content and answer.tool_calls is None


def test_answers_follow_the_response_format(server):
    class Person(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        age: int = pydantic.Field(ge=0, le=120)

    options = {"model": server.model, "messages": user("Invent a person."), "temperature": 0}
    message = server.client.chat.completions.parse(response_format=Person, **options).choices[0].message
    assert isinstance(message.parsed, Person) and list(json.loads(message.content)) == ["name", "age"]
    request = "Ann is 30 years old. Give only her name and age."
    assert isinstance(json.loads(say(server, request, response_format={"type": "json_object"}, max_tokens=300)), dict)


def test_200_constrained_answers_all_validate(server):
    def record(**properties):
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    word = {"type": "string", "minLength": 1, "maxLength": 8}
    schemas = [
        WEATHER,
        record(age={"type": "integer", "minimum": 18, "maximum": 65}, member={"type": "boolean"}),
        record(tags={"type": "array", "items": word, "minItems": 1, "maxItems": 3}),
        record(id={"anyOf": [word, {"type": "null"}]}, kind={"const": 'a "b"'}),
        record(home={"$ref": "#/$defs/place"}) | {"$defs": {"place": record(town=word)}},
        record(score={"type": "number"}),
        {"type": "array", "items": {"enum": [1, "é", None, [2]]}, "maxItems": 4},
        record(**{"größe": {"type": ["integer", "null"], "minimum": -5, "maximum": 5}}) | {"required": []},
    ]
    texts = []
    for schema in schemas:
        response_format = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, "strict": True}}
        answer = ask(
            server, "Make up some data.", response_format=response_format, n=25, temperature=1.3, max_tokens=400, seed=1
        )
        for choice in answer.choices:
            jsonschema.validate(json.loads(choice.message.content), schema)
            texts.append(choice.message.content)
    assert len(texts) == 200 and len(set(texts)) > 60


def test_completions_take_text_tokens_and_lists(server, tokenizer):
    answer = complete(server, COUNTING, logprobs=2)
    text, odds = answer.choices[0].text, answer.choices[0].logprobs
    assert text.startswith(" 5, 6") and answer.usage.completion_tokens == 16
    assert all((COUNTING + text).startswith(t, at) for t, at in zip(odds.tokens, odds.text_offset, strict=True))
    assert [max(others.values()) for others in odds.top_logprobs] == odds.token_logprobs
    assert complete(server, tokenizer.encode(COUNTING), echo=True).choices[0].text == COUNTING + text
    several = complete(server, [COUNTING, "a, b, c, d,"], n=2, stop=",")
    assert [choice.text for choice in several.choices] == [" 5", " 5", " e", " e"]


def test_powerinfer_completion(server, tokenizer):
    request = {"prompt": COUNTING, "temperature": 0, "repeat_penalty": 1, "stop": ["7"], "n_probs": 2}
    result = server("/completion", request).json
    assert (result["content"], result["stopping_word"], result["prompt"]) == (" 5, 6, ", "7", COUNTING)
    assert result["stop"] and result["stopped_word"] and not result["stopped_eos"] and not result["stopped_limit"]
    assert (
        result["tokens_evaluated"] == len(tokenizer.encode(COUNTING)) and result["timings"]["predicted_per_second"] > 0
    )
    defaults = server("/completion", {"prompt": COUNTING, "n_predict": 0}).json
    assert defaults["content"] == "" and defaults["generation_settings"]["repeat_penalty"] == pytest.approx(1.1)
    assert "".join(token["probs"][0]["tok_str"] for token in result["completion_probabilities"]) == result["content"]

    events = server("/completion", request | {"stream": True}).events
    assert "".join(event["content"] for event in events) == result["content"]
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    assert events[-1]["tokens_cached"] > 0

    mixed = {"prompt": ["1, 2,", *tokenizer.encode(" 3, 4,")], "logit_bias": [[tokenizer.encode("5")[0], False]]}
    result = server("/completion", request | mixed | {"n_predict": 2}).json
    assert result["stopped_limit"] and result["tokens_predicted"] == 2 and "5" not in result["content"]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": "hot"},
        {"n": 1.5},
        {"seed": 0.5},
        {"stop": [1]},
        {"top_logprobs": 2},
        {"logit_bias": {"49152": 1}},
        {"logit_bias": {"cat": 1}},
        {"modalities": ["text", "audio"]},
        {"web_search_options": {}},
        {"reasoning_effort": 3},
        {"extra_body": {"guided_json": {"type": "object"}}},
        {"functions": [TOOLS[0]["function"]]},
        {"tool_choice": "always"},
        {"response_format": {"type": "yaml"}},
        {"extra_body": {"mirostat": 2}},
        {"extra_body": {"temprature": 0}},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(server, options):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(server, CAPITAL, **options)
    (name,) = options.get("extra_body", options)
    assert refusal.value.param.startswith(name) and refusal.value.type == "invalid_request_error"


def test_other_refusals_say_why(server):
    for options in ({"suffix": "end"}, {"best_of": 2}, {"prompt": ""}):
        with pytest.raises(openai.BadRequestError, match=next(iter(options))):
            complete(server, **{"prompt": "a"} | options)
    with pytest.raises(openai.BadRequestError, match="not text"):
        ask(server, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}])
    with pytest.raises(openai.BadRequestError, match="dependentSchemas"):
        schema = {"type": "object", "dependentSchemas": {"a": WEATHER}}
        ask(server, CAPITAL, response_format={"type": "json_schema", "json_schema": {"name": "it", "schema": schema}})
    harmless = {"user": "me", "store": True, "stop": None, "verbosity": "low", "reasoning_effort": "high"}
    assert "Paris" in say(server, CAPITAL, **harmless)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_longer_than_the_context_gets_both_numbers(server, tokenizer, stream):
    messages = user("word " * 2000)
    length = len(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
    with pytest.raises(openai.BadRequestError, match=f"{length} tokens.* {CONTEXT}") as refusal:
        ask(server, messages, stream=stream)
    assert refusal.value.code == "context_length_exceeded"


def test_concurrent_requests_decode_together_and_get_their_own_answers(server):
    capitals = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo", "Germany": "Berlin"}

    def answer(country):
        return ask(server, f"What is the capital of {country}?", max_tokens=40, extra_body={"ignore_eos": True})

    tokens, batches = server.metric("decoded_tokens_total"), server.metric("decode_batches_total")
    with ThreadPoolExecutor(len(capitals)) as pool:
        for city, completion in zip(capitals.values(), pool.map(answer, capitals), strict=True):
            assert city in completion.choices[0].message.content
    assert server.metric("decoded_tokens_total") - tokens > 1.5 * (server.metric("decode_batches_total") - batches)
    eventually(lambda: server.metric("answers_running") == 0)
