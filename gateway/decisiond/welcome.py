"""What `decisiond serve --demo` prints when it is ready."""

from decisiond.config.keys import KEY_VARIABLE

DEMO_REQUEST = """{
  "state": "I was charged twice for order 1001. Please send the money back.",
  "questions": {
    "refund": {"type": "noul", "instructions": "Does the customer ask for a refund?"},
    "team": {"type": "choice", "instructions": "Which team should handle this?",
             "criteria": {"billing": "charges and refunds", "shipping": "late or lost parcels",
                          "technical": "errors and outages"}}
  }
}"""

DEMO_SCHEMA_REQUEST = """{
  "model": "smollm2",
  "instructions": "Assess each support message.",
  "contexts": ["I was charged twice for order 1001. Please send the money back."],
  "schema": {
    "team": {"type": "enum", "choices": ["billing", "shipping", "technical"], "description": "Which team should act?"},
    "refund": {"type": "boolean", "description": "Does the customer ask for a refund?"},
    "reason": {"type": "string", "max_tokens": 24, "description": "What went wrong?"}
  }
}"""


def demo_welcome(url: str, needs_key: bool) -> str:
    authorization = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if needs_key else ""
    return f"""
decisiond is ready. Open the playground at {url}/, or paste this into another terminal:

curl {url}/v1/systemone{authorization} -d '{DEMO_REQUEST}'

The default model, demo, is google/flan-t5-base, a small general model. It is fair at yes/no and multiple-choice
questions about short English text. Expect no better than chance at `score` questions, and its probabilities are not
calibrated.

The second, smollm2, is SmolLM2-135M-Instruct, a tiny chat model that loads when first asked. It can fill in a schema,
though it is often wrong:

curl {url}/v1/decision{authorization} -d '{DEMO_SCHEMA_REQUEST}'

For real work, serve a decision model:

decisiond serve LiquidAI/d1-3B-GGUF:Q8_0

Its licence (LFM Open License v1.0) allows commercial use only below USD 10 million in annual revenue.
"""
