"""Request bodies. The load generator puts each call's number in place of the mark, so no two are equal."""

import json
from random import Random
from typing import Any

from benchmark.prompts import code, prose, text

MARK = "@@@@@@@@"
CACHED = {"cache_control": {"type": "ephemeral"}}


def question(size: int, *, stream: bool = False) -> str:
    prompt = MARK + text(Random(1), prose, size)[: size - 120]
    return _request(stream=stream, messages=[{"role": "user", "content": prompt}])


def conversation(size: int, *, is_new: bool = False) -> str:
    """An agent's: 20 tools, a system prompt, and turns that read source files. It has three breakpoints.

    Only its last message differs from call to call, unless all of it `is_new`.
    """
    mark = MARK if is_new else ""
    random = Random(1)
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in ["path", "query"]}}
    tools: list[dict[str, Any]] = [
        {"name": f"tool_{number}", "description": text(random, prose, 150), "input_schema": schema}
        for number in range(20)
    ]
    tools[-1] |= CACHED
    system = [{"type": "text", "text": text(random, prose, 2_000), **CACHED}]
    messages: list[Any] = [{"role": "user", "content": text(random, prose, 100)}]
    written = len(_request(tools=tools, system=system, messages=messages))
    while written < size:
        call = f"toolu_{random.getrandbits(96):024x}"
        said = {"type": "text", "text": mark + text(random, prose, 60)}
        use = {"type": "tool_use", "id": call, "name": "tool_1", "input": {"path": f"src/{call[-6:]}.py"}}
        source = mark + text(random, code, random.uniform(200, 2_000))
        result = {"type": "tool_result", "tool_use_id": call, "content": source}
        turn = [{"role": "assistant", "content": [said, use]}, {"role": "user", "content": [result]}]
        messages += turn
        written += len(json.dumps(turn))
    messages[-1]["content"].append({"type": "text", "text": MARK, **CACHED})
    return _request(tools=tools, system=system, messages=messages)


def _request(**members: Any) -> str:
    return json.dumps({"model": "claude-sonnet-5", "max_tokens": 4096, **members}, separators=(",", ":"))
