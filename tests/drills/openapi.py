"""Schemathesis against our own OpenAPI document. Arguments go to `schemathesis run`."""

import subprocess
import sys
import tempfile

from tests.harness import Gateway
from tests.models import tiny_model
from tests.tools import tool

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def main():
    # A chat model with a projector takes every endpoint's requests. As the only model, it answers those that name none.
    with Gateway({"smollm2": {"source": tiny_model("smolvlm"), "threads": 1}}) as gateway:
        options = ["--checks", CHECKS, "--max-examples", "300", "--suppress-health-check", "all", *sys.argv[1:]]
        with tempfile.TemporaryDirectory() as folder:
            command = [tool("schemathesis"), "run", f"{gateway.url}/openapi.json", *options]
            status = subprocess.run(command, cwd=folder).returncode
        statuses = [event["status"] for event in gateway.events("request")]
        print(
            f"{len(statuses)} decision requests, {statuses.count(200)} answered; the highest status was {max(statuses)}"
        )
        faults = gateway.events("internal_error") + gateway.events("worker_lost")
    sys.exit(str(faults) if faults else status)


if __name__ == "__main__":
    main()
