"""Sends the same seeded requests to decisiond and to a live llama-server, and reports where they differ.

A difference is a probability that is off by more than --tolerance, another count of prompt tokens, a request that
llama-server answers and we reject, or any 5xx of ours. We are asked to `truncate`, because llama-server always does.

We differ from llama-server on purpose in these ways, which are left out of the requests or translated for it:

- A control token's spelling stays text. Only the spellings that a family itself escapes are generated.
- Integers from 2^63 stay exact. None is generated.
- granite-switch is shown an option's key where it has no description. llama-server is sent the key as the description.
- Absent instructions become a fixed sentence. llama-server is sent that sentence, unless the family has its own.
- A request in which every question has one option costs no tokens. Its token counts are not compared.
- A description of white space counts as none where it would hide the key. llama-server is sent none.
- An option with a blank key and no description is rejected. None is generated.
"""

import argparse
import copy
import json
import random
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from benchmarks.servers import start_gateway
from decisiond_worker.protocol.messages import Precision
from decisiond_worker.protocol.types import DEFAULT_INSTRUCTIONS, is_blank
from tests.generated_requests import generated_request
from tests.harness import PATIENCE_S, RUNTIMES, Reply
from tests.llama_server import llama_server
from tests.models import DECISION_FAMILIES, llama_server_options, tiny_model, tiny_projector
from tests.workloads import Request

DEFAULT_TOLERANCE = 0.005
CLIENT_COUNT = 6
REFERENCE_OPTIONS = ["--parallel", "1", "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
FAMILIES_THAT_HIDE_KEYS = ("lfm2-d1", "lfm3-d1", "lfm3-d1-omni")
FAMILIES_WITH_OWN_INSTRUCTIONS = ("vllm-d3", "h2o-lightning", "openbmb-minicpm-ocr-jev")


@dataclass(frozen=True)
class Case:
    name: str
    request: Request
    expected: Reply
    actual: Reply
    tolerance: float

    @property
    def outcome(self) -> str:
        if self.expected.status == 200:
            return "compared" if self.actual.status == 200 else "rejected by decisiond only"
        return "rejected by llama-server only" if self.actual.status == 200 else "rejected by both"

    @property
    def largest_difference(self) -> float:
        if self.outcome != "compared":
            return 0.0
        actual, expected = self.actual.probabilities, self.expected.probabilities
        return max(abs(actual[key] - expected[key]) for key in expected) if actual.keys() == expected.keys() else 1.0

    @property
    def mismatches(self) -> list[str]:
        if self.actual.status >= 500 or self.outcome == "rejected by decisiond only":
            return [f"status {self.actual.status}: {self.actual.body.decode()[:300]}"]
        if self.outcome != "compared":
            return []
        mismatches = []
        actual, expected = self.actual.usage["prompt_tokens"], self.expected.usage["input_tokens"]
        if actual != expected and not has_only_single_options(self.request):
            mismatches.append(f"{actual} prompt tokens against {expected}")
        if self.largest_difference > self.tolerance:
            mismatches.append(f"a probability is off by {self.largest_difference:.4f}")
        return mismatches


def has_only_single_options(request: Request) -> bool:
    return all(
        question["type"] != "noul" and len(question["criteria"]) == 1 for question in request["questions"].values()
    )


def translate_request(family: str, request: Request) -> Request:
    translated = copy.deepcopy(request)
    for question in translated["questions"].values():
        if family not in FAMILIES_WITH_OWN_INSTRUCTIONS:
            question.setdefault("instructions", DEFAULT_INSTRUCTIONS[question["type"]])
        criteria = question.get("criteria")
        if family in FAMILIES_THAT_HIDE_KEYS and question["type"] == "choice":
            question["criteria"] = {key: None if is_blank(text) else text for key, text in criteria.items()}
        if family == "granite-switch" and question["type"] == "choice":
            question["criteria"] = {key: key if is_blank(text) else text for key, text in criteria.items()}
        if family == "granite-switch" and question["type"] == "score":
            question["criteria"] = [str(key) if is_blank(text) else text for key, text in enumerate(criteria)]
    return translated


def post_request(url: str, request: Request) -> Reply:
    headers = {"Content-Type": "application/json"}
    call = urllib.request.Request(f"{url}/v1/systemone", json.dumps(request).encode(), headers)
    try:
        response = urllib.request.urlopen(call, timeout=PATIENCE_S)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return Reply(response.status, response.headers, response.read())


def query_llama_server(family: str, seed: int, answer_count: int) -> list[tuple[Request, Reply]]:
    """Generate requests until it has answered enough of them. Those that it rejected are returned too."""
    projector = tiny_projector(family)
    options = [*REFERENCE_OPTIONS, *llama_server_options(family), *(["--mmproj", str(projector)] if projector else [])]
    exchanges, answered_count = [], 0
    # On models this small, a second thread costs more in waiting than it saves.
    with llama_server(tiny_model(family), *options, "--threads", "1") as server:
        while answered_count < answer_count:
            request = generated_request(family, seed, len(exchanges))
            reply = post_request(server.url, translate_request(family, request))
            exchanges.append((request, reply))
            answered_count += reply.status == 200
            if len(exchanges) - answered_count > answer_count + 20:
                raise SystemExit(f"{family}: llama-server rejects most requests: {reply.body.decode()}")
    return exchanges


def query_decisiond(family: str, requests: list[Request], settings: dict[str, str]) -> list[Reply]:
    projector = tiny_projector(family)
    model = {"source": tiny_model(family), **settings} | ({"projector": projector} if projector else {})
    with start_gateway({"m": model}) as server, ThreadPoolExecutor(CLIENT_COUNT) as clients:
        print(f"{family}: {server.describe_runtime()}")
        return list(clients.map(server.gateway.post, [request | {"truncate": True} for request in requests]))


def compare_family(family: str, options: argparse.Namespace) -> list[Case]:
    requests, expected = zip(*query_llama_server(family, options.seed, options.requests), strict=True)
    settings = {"runtime": options.runtime} | ({"precision": options.precision} if options.precision else {})
    exchanges = zip(requests, expected, query_decisiond(family, requests, settings), strict=True)
    return [
        Case(f"{family}/{options.seed}/{index}", *exchange, options.tolerance)
        for index, exchange in enumerate(exchanges)
    ]


def summarize_cases(cases: list[Case]) -> str:
    counts = Counter(case.outcome for case in cases)
    outcomes = ("compared", "rejected by llama-server only", "rejected by both", "rejected by decisiond only")
    return (
        f"{', '.join(f'{counts[outcome]} {outcome}' for outcome in outcomes)}; "
        f"{sum(bool(case.mismatches) for case in cases)} differ; "
        f"largest difference {max(case.largest_difference for case in cases):.5f}"
    )


def build_recording(family: str, case: Case) -> dict:
    """A line that serves both in `tests/conformance/cases.jsonl` and in a file of `expected/`."""
    row = {"case": case.name, "family": family, "request": case.request}
    if case.expected.status != 200:
        return row | {"refused": case.expected.json["error"]["message"]}
    answers: dict[str, dict[str, float]] = {}
    for (question, key), probability in case.expected.probabilities.items():
        answers.setdefault(question, {})[key] = round(probability, 6)
    return row | {"prompt_tokens": case.expected.usage["input_tokens"], "answers": answers}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"default: {', '.join(DECISION_FAMILIES)}")
    parser.add_argument("--requests", type=int, default=200, help="how many llama-server must answer, per family")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--runtime", choices=["auto", *RUNTIMES], default="auto")
    parser.add_argument("--precision", choices=get_args(Precision))
    parser.add_argument("--tolerance", type=float, default=DEFAULT_TOLERANCE, help="default: %(default)s")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the differing requests and its answers here")
    options = parser.parse_args()
    if unknown := [name for name in options.families if name not in DECISION_FAMILIES]:
        parser.error(f"no such family: {', '.join(unknown)}")
    if options.requests < 1:
        parser.error("--requests must be at least 1")
    if not options.tolerance >= 0:
        parser.error(f"--tolerance must be at least 0, got {options.tolerance}")
    return options


def main() -> None:
    options = parse_arguments()
    print(f"seed {options.seed}")
    mismatched_cases = []
    for family in options.families or DECISION_FAMILIES:
        cases = compare_family(family, options)
        for case in cases:
            if case.mismatches:
                print(f"  {case.name}: {'; '.join(case.mismatches)}")
                mismatched_cases.append(build_recording(family, case))
        print(f"{family}: {summarize_cases(cases)}", flush=True)
        if options.save:
            # In ASCII, since some characters in the requests count as the end of a line for `str.splitlines`.
            options.save.write_text("".join(f"{json.dumps(row)}\n" for row in mismatched_cases), encoding="ascii")
    raise SystemExit(1 if mismatched_cases else 0)


if __name__ == "__main__":
    main()
