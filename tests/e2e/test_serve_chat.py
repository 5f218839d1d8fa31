"""Whole conversations through the server, with models that say what the test wants."""

import contextlib
import json
from pathlib import Path

import numpy as np
import openai
import pytest
from chat_probe import CONTROL, END, WEATHER
from gguf_conversion import convert
from mock_hub import MODEL, MockHub, read_tree
from serving import Server
from test_chat_template import PLAIN, STYLES, user
from tiny_models import byte_tokenizer, make_model

CONTEXT = 2048
ARGUMENTS = '{"city": "Oslo"}'
GRANITE_CALL = f'<tool_call>[{{"name": "get_weather", "arguments": {ARGUMENTS}}}]'
HARMONY_CALL = (
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
    f"<|start|>assistant<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{ARGUMENTS}"
)
NOT_BOTH = "{% for m in messages %}{{ raise_exception('no') if m.content and m.thinking }}{% endfor %}"


def save_scripted_model(path: Path, template: str, script: dict[int, str] | None = None, **keys) -> Path:
    """A GPT-2 that sees only positions. After a prompt of as many tokens as a key of `script`, it says that text."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([*CONTROL, "<|return|>", "<|call|>"])  # with these, <|end|> ends no answer
    size, end = tokenizer.get_vocab_size(), tokenizer.token_to_id(END)
    shape = {"vocab_size": size, "max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
    file = convert(make_model("gpt2", **shape), tokenizer)
    said = np.full(CONTEXT, end)
    for start, text in (script or {}).items():
        ids = tokenizer.encode(text).ids
        said[start - 1 : start - 1 + len(ids)] = ids
    codes = np.random.default_rng(0).normal(size=file.tensors["token_embd.weight"].shape).astype(np.float32)
    file.tensors = {name: np.full_like(tensor, "norm.weight" in name) for name, tensor in file.tensors.items()}
    file.tensors |= {"position_embd.weight": codes[said], "output.weight": codes}
    file.keys |= {"tokenizer.ggml.eos_token_id": end, "tokenizer.chat_template": template}
    file.keys |= {f"tokenizer.{key}": value for key, value in keys.items()}
    return file.save(path)


def ask(server: Server, messages: list, stream=False, **options):
    request = {"model": server.model, "messages": messages, "temperature": 0} | options
    if not stream:
        return server.client.chat.completions.create(**request).choices[0].message
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(stream=True, **request):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0].message


def prompt_size(server: Server, messages: list, **options) -> int:
    response = server("/v1/chat/completions", {"messages": messages, "max_tokens": 0} | options)
    assert response.status == 200, response.text
    return response.json["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("template", "calling", "answering", "choices"),
    [
        (STYLES["granite"][0], GRANITE_CALL, "Warm.", ["auto", "required"]),
        (NOT_BOTH + STYLES["harmony"][0], HARMONY_CALL, "<|channel|>final<|message|>Warm.", ["auto"]),
    ],
    ids=["granite", "harmony"],
)
def test_a_call_is_made_taken_back_with_its_result_and_answered(
    hotrow, tmp_path, template, calling, answering, choices
):
    def with_result(message) -> list:
        assert message.tool_calls, message
        [call] = message.tool_calls
        assert (call.function.name, call.function.arguments) == ("get_weather", ARGUMENTS)
        return [*question, message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "21 " * 50}]

    def serve(script: dict[int, str]) -> Server:
        return Server(hotrow, "-m", save_scripted_model(tmp_path / f"{len(script)}.gguf", template, script))

    question, tools = [user("Weather?")], {"tools": [WEATHER]}
    with serve({}) as server:
        script = {prompt_size(server, question, **tools): calling}
    with serve(script) as server:
        script[prompt_size(server, with_result(ask(server, question, **tools)), **tools)] = answering
    with serve(script) as server:
        for choice in choices:
            for stream in (False, True):
                messages = with_result(ask(server, question, stream, tool_choice=choice, **tools))
                assert ask(server, messages, stream, **tools).content == "Warm."


def test_a_prefill_starts_the_whole_message_and_is_not_streamed_as_in_llama_server(hotrow, tmp_path):
    template = "{% for m in messages %}{{ m.content }}|{% endfor %}>"
    model = save_scripted_model(tmp_path / "model.gguf", template, {len("Hi|>It is"): " warm."})
    messages = [user("Hi"), {"role": "assistant", "content": "It is"}]
    with Server(hotrow, "-m", model) as server:
        assert [ask(server, messages, stream).content for stream in (False, True)] == ["It is warm.", " warm."]


@pytest.mark.parametrize("packed", [False, True])
def test_a_gguf_files_named_templates_are_used(hotrow, tmp_path, packed):
    named = {"chat_template.tool_use": STYLES["hermes"][0], "chat_template.rag": "rag:{{ messages[0].content }}"}
    model = save_scripted_model(tmp_path / "model.gguf", PLAIN, chat_templates=["rag", "tool_use"], **named)
    if packed:
        file = convert(make_model(max_position_embeddings=CONTEXT))
        file.keys |= {f"tokenizer.{key}": text for key, text in (named | {"chat_template": PLAIN}).items()}
        file.keys["tokenizer.chat_templates"] = ["rag"]
        source = file.save(tmp_path / "llama.gguf")
        model = hotrow.json("pack", "-m", source, "--bits", 16, "-t", 1, "-o", tmp_path / "model.hotrow")["path"]
    (tmp_path / "tools.jinja").write_text(STYLES["hermes"][0])
    sizes = []
    for flags in ([], ["--chat-template", tmp_path / "tools.jinja"], ["--chat-template", "rag"]):
        with Server(hotrow, "-m", model, *flags) as server:
            sizes.append([prompt_size(server, [user("Hi")], tools=tools) for tools in ([], [WEATHER])])
    own, with_tools, rag = sizes
    assert own[1] == with_tools[1] and own[0] < with_tools[0] and rag[0] == len("rag:Hi")


def test_a_gguf_file_that_only_names_a_template_is_not_given_that_name_as_a_prompt(hotrow, tmp_path):
    chat = ["chat", "-p", "Hi", "-n", 1, "-m"]
    answer = hotrow.json(*chat, save_scripted_model(tmp_path / "a.gguf", "chatml"))
    assert answer["prompt_tokens"] == len("_user\nHi_\n_assistant\n")
    assert "no chat template" in hotrow.error(*chat, save_scripted_model(tmp_path / "b.gguf", "mistral-v7"))


def test_a_folders_extra_templates_reach_a_pack_that_is_already_cached(hotrow, own_llama, tmp_path):
    def prompt_tokens(model, *flags) -> int:
        return hotrow.json("chat", "-m", model, "-p", "Hi", "-n", 1, "-t", 1, *flags)["prompt_tokens"]

    cached = Path(hotrow.json("pack", "-m", own_llama, "-t", 1)["path"])
    made = cached.stat().st_mtime_ns
    (own_llama / "chat_template.json").write_text(json.dumps({"chat_template": "usual"}))
    (own_llama / "additional_chat_templates").mkdir()
    (own_llama / "additional_chat_templates" / "a_name_too_long_for_a_section.jinja").write_text("the other")
    named = ["--chat-template", "a_name_too_long_for_a_section"]
    copy = hotrow.json("pack", "-m", own_llama, "--bits", 16, "-t", 1, "-o", tmp_path / "copy.hotrow")["path"]
    for model in (own_llama, copy):
        assert (prompt_tokens(model), prompt_tokens(model, *named)) == (len("usual"), len("the other"))
    assert list(hotrow.cache.glob("*.hotrow")) == [cached] and cached.stat().st_mtime_ns == made


def test_extra_templates_are_downloaded(hotrow, tiny_llama):
    with contextlib.closing(MockHub()) as hub:
        hub.files = read_tree(tiny_llama) | {
            "chat_template.json": b'{"chat_template": "usual"}',
            "additional_chat_templates/rag.jinja": b"the other",
        }
        env = {"HF_ENDPOINT": hub.url, "no_proxy": "127.0.0.1", "HF_TOKEN": "", "HF_HUB_OFFLINE": ""}
        chat = ["chat", "-m", MODEL, "--exact", "-p", "Hi", "-n", 1]
        assert hotrow.json(*chat, env=env)["prompt_tokens"] == len("usual")
        assert hotrow.json(*chat, "--chat-template", "rag", env=env)["prompt_tokens"] == len("the other")
