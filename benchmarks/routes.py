"""What fallback, the gateway itself and a neighbour's flood add to a request's time."""

import http.client
import json
import random
import statistics
import time

from tests.harness import Gateway, steady_load, wait_until
from tests.models import timing_model
from tests.stand_in import ENVIRONMENT, StandIn
from tests.workloads import Request, prose, questions

FLOODERS = 8
LIGHT, HEAVY = ({"Authorization": f"Bearer {key}"} for key in ("light", "heavy"))


def seconds(connection: http.client.HTTPConnection, request: Request, headers: dict[str, str]) -> float:
    started = time.perf_counter()
    connection.request("POST", "/v1/systemone", json.dumps(request), headers | {"Cache-Control": "no-cache"})
    response = connection.getresponse()
    if response.read() and response.status != 200:
        raise SystemExit(f"status {response.status}")
    return time.perf_counter() - started


def fallback() -> None:
    body = {"state": prose(random.Random(0), 10), "questions": questions(random.Random(0), 3)}
    with StandIn("liquid") as broken, StandIn("liquid") as working:
        models, routes = (
            {"broken": broken.config(), "working": working.config()},
            {"r": {"targets": ["broken", "working"]}},
        )
        broken.fail("402")
        with Gateway(models, routes=routes, environment=ENVIRONMENT) as gateway:
            connection = gateway.connect()
            rounds = [
                [seconds(connection, body | {"model": name}, {}) for name in ("working", "r")] for _ in range(1000)
            ]
    direct, routed = (1000 * statistics.median(timings) for timings in zip(*rounds, strict=True))
    print(f"a stand-in provider, directly {direct:.2f} ms, and past an open breaker {routed:.2f} ms")


def flood(sentences: int, seed: int):
    asked = questions(random.Random(seed), 1)
    return lambda number: {"state": prose(random.Random(f"{seed}/{number}"), sentences), "questions": asked}


def two_tenants(light_weight: int) -> Gateway:
    tenants = {"light": {"api_key_env": "LIGHT", "weight": light_weight}, "heavy": {"api_key_env": "HEAVY"}}
    return Gateway({"m": timing_model()}, tenants=tenants, environment={"LIGHT": "light", "HEAVY": "heavy"})


def beside_a_flood() -> None:
    def light_timings(first: int) -> list[float]:
        timings = []
        for number in range(first, first + 20):
            time.sleep(random.uniform(0.3, 0.8))
            timings.append(seconds(connection, flood(3, 1)(number), LIGHT))
        return timings

    with two_tenants(light_weight=1) as gateway:
        connection = gateway.connect()
        alone = statistics.median(light_timings(0))
        with steady_load(gateway, flood(100, 2), FLOODERS, HEAVY):
            beside = light_timings(100)
    print(
        f"a short request alone {alone:.2f} s; beside {FLOODERS} clients with 1,400-token states, median "
        f"{statistics.median(beside):.2f} s and slowest {max(beside):.2f} s ({max(beside) / alone:.1f} times)"
    )


def two_floods() -> None:
    def tokens() -> list[float]:
        metrics = gateway.metrics(LIGHT)
        return [metrics("tenant_tokens_total", tenant=name) for name in ("light", "heavy")]

    with (
        two_tenants(light_weight=3) as gateway,
        steady_load(gateway, flood(10, 1), 4, LIGHT) as light,
        steady_load(gateway, flood(40, 2), 4, HEAVY) as heavy,
    ):
        wait_until(lambda: light and heavy)
        before = tokens()
        time.sleep(20)
        three, one = (now - then for now, then in zip(tokens(), before, strict=True))
    print(f"floods with weights 3 and 1 get {three / (three + one):.1%} and {one / (three + one):.1%} of the tokens")


if __name__ == "__main__":
    fallback()
    beside_a_flood()
    two_floods()
