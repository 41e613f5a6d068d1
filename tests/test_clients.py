"""The official SDKs and the public compatibility suite, with nothing changed but the base URL."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typesafe_sdk import Choice, Noul, Score, TypeSafeClient, TypeSafeError

from tests.harness import Gateway
from tests.models.cache import CACHE

KEY = "test-key"
# Long enough that the SDKs compress it.
STATE = {"ticket": "I was charged twice. " * 100}
JAVASCRIPT_SDK = "@typesafe-ai/sdk@0.7.0"
JAVASCRIPT = """
const { TypeSafeClient, choice, noul, score } = require("@typesafe-ai/sdk");
(async () => {
  const client = new TypeSafeClient();
  const questions = { a: noul("Refund?"), b: choice(null, { x: null, y: "other" }), c: score("How?", ["low", "high"]) };
  const reply = await client.systemOne({ state: JSON.parse(process.argv[1]), questions });
  const error = await client.systemOne({ model: "nope", state: "x", questions }).catch((thrown) => thrown.message);
  console.log(JSON.stringify({ reply, error, models: await client.models.list() }));
})();
"""


@pytest.fixture(scope="module")
def gateway(d1_file):
    with Gateway({"d1": {"source": d1_file, "threads": 1}}, environment={"DECISIOND_API_KEY": KEY}) as gateway:
        yield gateway


def test_python_sdk(gateway):
    questions = {
        "a": Noul(instructions="Refund?"),
        "b": Choice(criteria={"x": None, "y": {"what": "other"}}),
        "c": Score(instructions="How?", criteria=["low", "high"]),
    }
    with TypeSafeClient(base_url=gateway.url, api_key=KEY, compression="zstd") as client:
        for _ in range(20):
            reply = client.system_one(state=STATE, questions=questions)
            assert reply.choices["b"].choice in "xy"
            assert reply.request_id.startswith("req_")
        assert [model.name for model in client.models.list().models] == ["d1"]
        with pytest.raises(TypeSafeError, match="name one of: d1"):
            client.system_one(state="x", questions=questions, model="nope")
    with (
        TypeSafeClient(base_url=gateway.url, api_key="wrong") as client,
        pytest.raises(TypeSafeError, match="not valid"),
    ):
        client.system_one(state="x", questions=questions)


def test_javascript_sdk(gateway):
    folder = CACHE / JAVASCRIPT_SDK.replace("/", "-")
    if not (folder / "node_modules").exists():
        subprocess.run(
            ["npm", "install", "--silent", "--no-package-lock", "--prefix", folder, JAVASCRIPT_SDK], check=True
        )
    environment = os.environ | {"TYPESAFE_BASE_URL": gateway.url, "TYPESAFE_API_KEY": KEY}
    output = json.loads(
        subprocess.check_output(["node", "-e", JAVASCRIPT, json.dumps(STATE)], cwd=folder, env=environment)
    )
    assert [answer["type"] for answer in output["reply"]["answers"].values()] == ["noul", "choice", "score"]
    assert "name one of: d1" in output["error"]
    assert '"name": "d1"' in json.dumps(output["models"])


def test_jevcompat_finds_every_must_and_should_met(gateway):
    command = [Path(sys.executable).with_name("jevcompat"), "test", gateway.url, "--key", KEY]
    report = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    assert re.search(r"^conformant to spec .*: MUST (\d+)/\1, SHOULD (\d+)/\2$", report, re.MULTILINE), report
