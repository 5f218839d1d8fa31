"""Real clients, with only a base URL changed. Each asks for the weather, runs the tool, and returns the answer."""

import asyncio
import json
import os

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true"}

import agents
import anthropic
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

QUESTION = "What is the weather in Oslo?"
ASKED = {"role": "user", "content": QUESTION}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "The weather now."}
GPT, CLAUDE = "gpt-local", "claude-sonnet-5"


def get_weather(city: str) -> str:
    """The weather now."""
    return f"21 degrees in {city}"


def settings(url: str) -> dict:
    return {"base_url": url, "api_key": "none"}


def openai_chat(url: str, stream: bool) -> str:
    api, messages = openai.OpenAI(**settings(f"{url}/v1")).chat.completions, [ASKED]
    tools = [{"type": "function", "function": FUNCTION | {"parameters": CITY}}]

    def ask():
        if not stream:
            return api.create(model=GPT, messages=messages, tools=tools).choices[0].message
        with api.stream(model=GPT, messages=messages, tools=tools) as events:
            return events.get_final_completion().choices[0].message

    while (message := ask()).tool_calls:
        messages.append(message.model_dump())
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


def openai_responses(url: str, stream: bool) -> str:
    api, items = openai.OpenAI(**settings(f"{url}/v1"), _strict_response_validation=True).responses, [ASKED]
    tools = [FUNCTION | {"type": "function", "parameters": CITY, "strict": False}]

    def ask():
        if not stream:
            return api.create(model=GPT, input=items, tools=tools)
        with api.stream(model=GPT, input=items, tools=tools) as events:
            return events.get_final_response()

    while (response := ask()).output[-1].type == "function_call":
        items += response.output
        for call in (item for item in response.output if item.type == "function_call"):
            result = get_weather(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return response.output_text


def anthropic_messages(url: str, stream: bool) -> str:
    api, messages = anthropic.Anthropic(**settings(url), _strict_response_validation=True).messages, [ASKED]
    options = {"model": CLAUDE, "max_tokens": 2048, "tools": [FUNCTION | {"input_schema": CITY}]}
    options["thinking"] = {"type": "enabled", "budget_tokens": 1024}

    def ask():
        if not stream:
            return api.create(messages=messages, **options)
        with api.stream(messages=messages, **options) as events:
            return events.get_final_message()

    while (message := ask()).stop_reason == "tool_use":
        calls = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": get_weather(**c.input)} for c in calls]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    return message.content[-1].text


def openai_agents(url: str, stream: bool) -> str:
    provider = agents.OpenAIProvider(openai_client=openai.AsyncOpenAI(**settings(f"{url}/v1")))
    config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
    agent = agents.Agent(name="Forecaster", tools=[agents.function_tool(get_weather)])

    async def run() -> str:
        if not stream:
            return (await agents.Runner.run(agent, QUESTION, run_config=config)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.run(run())


def pydantic_ai_with(make_model):
    def loop(url: str, stream: bool) -> str:
        async def drain(_, events) -> None:
            async for _ in events:
                pass

        agent = pydantic_ai.Agent(make_model(url), tools=[get_weather])
        return asyncio.run(agent.run(QUESTION, event_stream_handler=drain if stream else None)).output

    return loop


def langchain_with(**options):
    def loop(url: str, stream: bool) -> str:
        model = ChatOpenAI(model=GPT, streaming=stream, **settings(f"{url}/v1"), **options)
        return create_agent(model, [get_weather]).invoke({"messages": [ASKED]})["messages"][-1].text

    return loop


def at_openai(kind):
    return lambda url: kind(GPT, provider=OpenAIProvider(**settings(f"{url}/v1")))


LOOPS = {
    "openai chat": openai_chat,
    "openai responses": openai_responses,
    "anthropic": anthropic_messages,
    "openai-agents": openai_agents,
    "pydantic-ai responses": pydantic_ai_with(at_openai(OpenAIResponsesModel)),
    "pydantic-ai chat": pydantic_ai_with(at_openai(OpenAIChatModel)),
    "pydantic-ai anthropic": pydantic_ai_with(
        lambda url: AnthropicModel(CLAUDE, provider=AnthropicProvider(**settings(url)))
    ),
    "langchain chat": langchain_with(use_responses_api=False),
    "langchain responses": langchain_with(use_responses_api=True),
}
