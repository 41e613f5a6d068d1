"""Two fronts, HAProxy and three backends, from what the chart renders."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from typesafe_sdk import Noul, TypeSafeClient

from tests.drills.layout import LargeLayout
from tests.harness import Gateway, wait_until
from tests.workloads import prose

QUESTIONS = {"late": Noul(instructions="Is it late?"), "angry": Noul(instructions="Is the customer angry?")}


@pytest.fixture(scope="module")
def layout(d1_file):
    model = {"source": d1_file, "projector": "none", "threads": 1}
    config = {"models": {"d1": model}, "tenants": {"health": {"api_key_env": "HEALTH", "local_only": True}}}
    with LargeLayout(config, {"HEALTH": "health-key"}) as layout:
        yield layout


def converse(url, seeds, preamble):
    def one(seed):
        rng = random.Random(seed)
        turns = [{"role": "system", "content": preamble}, {"role": "user", "content": prose(rng, 8)}]
        with TypeSafeClient(base_url=url, api_key="health-key") as client:
            for _ in range(6):
                yield client.system_one(state=turns, questions=QUESTIONS).nouls["late"].noul
                turns.append({"role": "user", "content": prose(rng, 2)})

    with ThreadPoolExecutor(12) as clients:
        return [answer for answers in clients.map(lambda seed: list(one(seed)), seeds) for answer in answers]


def test_growing_conversations_reach_every_backend_and_stay_warm(layout, d1_file):
    preamble = prose(random.Random("preamble"), 6)
    with Gateway({"d1": {"source": d1_file, "threads": 1}}) as one:
        expected = converse(one.url, range(48), preamble)
        alone = one.metric("computed_tokens_total")
    assert converse(layout.url, range(48), preamble) == pytest.approx(expected, abs=0.005)
    computed = [backend.metric("computed_tokens_total") for backend in layout.gateways("backend")]
    print(f"three backends computed {computed}, which is {sum(computed) / alone:.3f} times what one did")
    assert min(computed) > 0 and sum(computed) <= 1.2 * alone
    assert all(front.metric("requests_total", code=200) for front in layout.gateways("front"))


def test_replacing_each_process_in_turn_fails_no_request(layout):
    stop, answered = threading.Event(), []

    def client(seed):
        rng = random.Random(seed)
        with TypeSafeClient(base_url=layout.url, api_key="health-key") as sdk:
            while not stop.wait(0.02):
                answered.append(sdk.system_one(state=prose(rng, 4), questions=QUESTIONS).model)

    with ThreadPoolExecutor(4) as clients:
        running = [clients.submit(client, seed) for seed in range(4)]
        try:
            for kind, pods in layout.pods.items():
                for address in list(pods):
                    # With no time to be unlisted, which is harder than in a cluster.
                    layout.replace(kind, address, unlist_s=0)
            enough = len(answered) + 20
            wait_until(lambda: len(answered) >= enough or any(each.done() for each in running))
        finally:
            stop.set()
    for each in running:
        each.result()
    print(f"{len(answered)} requests")
    assert set(answered) == {"d1"}
