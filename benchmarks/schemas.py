"""Times /v1/decision on SmolLM2 beside llama-server generating the same object under a JSON schema.

Both are told the same, with their system message warm. Every context is new.
"""

import argparse
import json
import os
import random
import statistics
import time
import urllib.request

from decisiond.api.schema_fields import read_schema
from decisiond_worker.protocol.types import OutputSchema
from decisiond_worker.structured_output.messages import format_system_message
from tests.harness import Gateway
from tests.llama_server import llama_server
from tests.models import smollm2
from tests.workloads import TEAMS, prose

INSTRUCTIONS = "Assess each support ticket."
REASON_TOKENS = 16
CLOSED = {
    "team": {"type": "string", "enum": list(TEAMS), "description": "Which team should handle it?"},
    "urgent": {"type": "boolean", "description": "Does it need an answer today?"},
    "priority": {"type": "integer", "minimum": 1, "maximum": 5, "description": "5 is the highest"},
    "sentiment": {"type": "string", "enum": ["negative", "neutral", "positive"], "description": "The writer's mood"},
    "refund": {"type": "boolean", "description": "Is money asked for?"},
    "channel": {"type": "string", "enum": ["phone", "email", "chat"], "description": "How to reply"},
    "days_open": {"type": "integer", "minimum": 0, "maximum": 9, "description": "Days since it began"},
    "escalate": {"type": "boolean", "description": "Should a manager see it?"},
}
REASON = {"type": "string", "description": "Why, in a sentence"}
OURS = {"properties": CLOSED | {"reason": REASON | {"max_tokens": REASON_TOKENS}}}


def timed(url: str, body: dict) -> tuple[float, dict]:
    started = time.perf_counter()
    reply = json.load(urllib.request.urlopen(url, json.dumps(body).encode()))
    return time.perf_counter() - started, reply


def generate(url: str, context: str, reason: str) -> tuple[float, dict]:
    """Its reason is held to as many characters as ours has, since a JSON schema cannot count tokens."""
    *closed, open_field = read_schema(OURS)
    system = format_system_message(OutputSchema(INSTRUCTIONS, tuple(closed), open_field))
    properties = CLOSED | {"reason": REASON | {"minLength": len(reason), "maxLength": len(reason)}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    messages = [{"role": "system", "content": system}, {"role": "user", "content": context}]
    return timed(f"{url}/v1/chat/completions", {"messages": messages, "temperature": 0, "json_schema": schema})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=15)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    rng, rows = random.Random(options.seed), []
    threads = str(len(os.sched_getaffinity(0)))
    with Gateway({"m": smollm2()}) as ours, llama_server(smollm2(), "-t", threads) as theirs:
        while len(rows) <= options.requests:
            context = prose(rng, 3) + " Please call me back before the end of the week, if possible."
            body = {"instructions": INSTRUCTIONS, "contexts": [context], "schema": OURS}
            our_s, reply = timed(f"{ours.url}/v1/decision", body)
            usage = reply["usage"]
            if usage["generated_tokens"] == REASON_TOKENS:
                their_s, chat = generate(theirs.url, context, reply["results"][0]["decision"]["reason"])
                rows.append((our_s, their_s, usage["context_tokens"], chat["usage"]["completion_tokens"]))
        many_s, _ = timed(f"{ours.url}/v1/decision", body | {"contexts": [prose(rng, 3) for _ in range(64)]})
    our_s, their_s, context_tokens, their_tokens = map(statistics.median, zip(*rows[1:], strict=True))
    print(f"seed {options.seed}; medians of {options.requests} contexts of {context_tokens:.0f} tokens")
    print(f"decisiond {1000 * our_s:.0f} ms; llama-server {1000 * their_s:.0f} ms for {their_tokens:.0f} tokens")
    print(f"ratio {their_s / our_s:.2f}; in a call with 64 contexts, {1000 * many_s / 64:.0f} ms each")


if __name__ == "__main__":
    main()
