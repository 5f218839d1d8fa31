"""Requests with the fields that popular programs send, in our own words. Each is a path and a body."""

PATH = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {"path": {"type": "string"}, "limit": {"type": "number", "exclusiveMinimum": 0}},
    "required": ["path"],
    "additionalProperties": False,
}
READ = {"name": "read", "description": "Reads a file."}
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(words: str, kind: str = "text") -> dict:
    return {"type": kind, "text": words}


CODEX = {
    "model": "gpt-5-codex",
    "instructions": "You change code.",
    "input": [
        {"type": "message", "role": "developer", "content": [text("Ask first.", "input_text")]},
        {"type": "message", "role": "user", "content": [text("Fix it.", "input_text")]},
        {"type": "reasoning", "summary": [text("Look.", "summary_text")], "content": None, "encrypted_content": None},
        {"type": "function_call", "name": "read", "arguments": '{"path": "a"}', "call_id": "call_1"},
        {"type": "function_call_output", "call_id": "call_1", "output": "x = 1"},
        {"type": "custom_tool_call", "status": "completed", "name": "patch", "input": "+y", "call_id": "call_2"},
        {"type": "custom_tool_call_output", "call_id": "call_2", "output": "Done"},
    ],
    "tools": [
        READ | {"type": "function", "strict": False, "parameters": PATH},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"}},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "text": {"verbosity": "low"},
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread-1",
}

CLAUDE_CODE = {
    "model": "claude-sonnet-5",
    "system": [text("x-anthropic-billing-header: cch=1;"), text("You change code.") | CACHED],
    "messages": [
        {"role": "user", "content": [text("<reminder>Ask first.</reminder>"), text("Fix it.")]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look.", "signature": "unsigned"},
                {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {"path": "a"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "x = 1"} | CACHED]},
    ],
    "tools": [READ | {"input_schema": PATH}],
    "metadata": {"user_id": "user_1"},
    "max_tokens": 32000,
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "high"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "stream": True,
}

CLINE = {
    "model": "qwen3-coder",
    "messages": [
        {"role": "system", "content": "You change code."},
        {"role": "user", "content": [text("<task>Fix it.</task>"), text("<environment/>") | CACHED]},
    ],
    "tools": [{"type": "function", "function": READ | {"strict": False, "parameters": PATH}}],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "temperature": 0,
    "reasoning_effort": "medium",
    "stream": True,
    "stream_options": {"include_usage": True},
}

OPEN_WEBUI = {
    "model": "llama3:latest",
    "messages": [{"role": "user", "content": "Hello"}],
    "stream": True,
    "seed": 1,
    "top_k": 40,
    "min_p": 0,
    "mirostat": 0,
    "tfs_z": 1,
    "repeat_last_n": 64,
    "num_ctx": 2048,
    "keep_alive": "5m",
    "user": "someone",
}

SILLYTAVERN = {
    "prompt": "You: Hello\nAda:",
    "stream": True,
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 40,
    "min_p": 0.02,
    "dry_multiplier": 0.8,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "dry_sequence_breakers": '["\\n", ":", "\\"", "*"]',
    "xtc_threshold": 0.1,
    "xtc_probability": 0.5,
    "mirostat_tau": 5,
    "mirostat_eta": 0.1,
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    "api_type": "llamacpp",
    "api_server": "http://127.0.0.1:8080",
    "logit_bias": [],
    "banned_strings": [],
    **dict.fromkeys(["max_new_tokens", "max_tokens", "n_predict", "num_predict"], 8),
    **dict.fromkeys(["truncation_length", "num_ctx"], 2048),
    **dict.fromkeys(["stop", "stopping_strings"], ("\nYou:",)),
    **dict.fromkeys(["seed", "sampler_seed"], -1),
    **dict.fromkeys(["repetition_penalty", "repeat_penalty", "rep_pen"], 1.1),
    **dict.fromkeys(["typical_p", "typical", "tfs", "tfs_z", "guidance_scale", "smoothing_curve", "rep_pen_slope"], 1),
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "skew", "min_tokens", "smoothing_factor", "top_a"], 0),
    **dict.fromkeys(["dry_penalty_last_n", "max_tokens_second", "mirostat", "mirostat_mode", "nsigma", "min_keep"], 0),
    **dict.fromkeys(["rep_pen_range", "repetition_penalty_range", "repeat_last_n", "top_n_sigma"], 0),
    **dict.fromkeys(["add_bos_token", "skip_special_tokens", "cache_prompt"], True),
    **dict.fromkeys(["ban_eos_token", "ignore_eos", "legacy_api"], False),
    **dict.fromkeys(["custom_token_bans", "negative_prompt", "grammar_string", "grammar"], ""),
}

REQUESTS = {
    "Codex CLI": ("/v1/responses", CODEX),
    "Claude Code": ("/v1/messages?beta=true", CLAUDE_CODE),
    "Cline": ("/v1/chat/completions", CLINE),
    "Open WebUI": ("/v1/chat/completions", OPEN_WEBUI),
    "SillyTavern": ("/completion", SILLYTAVERN),
}
