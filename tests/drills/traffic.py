"""Mixed traffic from several tenants, in which every answer is compared with a quiet server's."""

import http.client
import json
import random
import time
from collections import Counter
from contextlib import closing
from urllib.parse import urlsplit

from tests.workloads import agent, photo, policy, single, triage

TOLERANCE = 0.005
HANG_S = 60
BYPASS_SHARE = 0.9
# As the official SDKs retry.
RETRIED, PAUSES_S = (429, 500, 502, 503, 504), (0.5, 1)


def flat(answer):
    return answer.get("probabilities") or {"noul": answer["noul"]}


class Traffic:
    def __init__(self, quiet, seed):
        rng = random.Random(seed)
        made = [single(rng, 3), triage(rng, 4), agent(rng, 1), policy(rng, 1), photo(rng, 3)]
        self.lanes = [lane for lanes in made for lane in lanes]
        self._expected = {
            (id(body), model): quiet.post(body | {"model": model}).json["answers"]
            for lane in self.lanes
            for body in lane
            for model in ("d1", "hosted")
        }
        self.counts, self.faults, self.slowest_s = Counter(), [], 0.0

    def run_client(self, url, tenant, names, stop):
        rng = random.Random()
        with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=HANG_S)) as connection:
            while not stop.is_set():
                lane, name = rng.choice(self.lanes), rng.choice(names)
                if tenant == "bulk":
                    self._ask_in_bulk(connection, tenant, name, [body for body in lane if "images" not in body])
                    stop.wait(2)
                    continue
                for body in lane[: None if isinstance(lane[0]["state"], list) else 8]:
                    if stop.wait(rng.uniform(0, 0.3)):
                        return
                    if reply := self._post(connection, tenant, "/v1/systemone", body | {"model": name}):
                        self._check(tenant, body, reply)
                self._post(connection, tenant, "/v1/systemone", {"model": name, "stat": "a mistake"}, expected=422)

    def _ask_in_bulk(self, connection, tenant, name, bodies):
        batch = bodies and {
            "model": name,
            "states": [body["state"] for body in bodies],
            "questions": bodies[0]["questions"],
        }
        if reply := batch and self._post(connection, tenant, "/v1/systemone/batch", batch):
            for body, result in zip(bodies, reply["results"], strict=True):
                self._check(tenant, body, result)

    def _post(self, connection, tenant, path, body, expected=200):
        headers = {"Authorization": f"Bearer {tenant}-key"}
        if random.random() < BYPASS_SHARE:
            headers["Cache-Control"] = "no-cache"
        for pause_s in (*PAUSES_S, None):
            started = time.monotonic()
            try:
                connection.request("POST", path, json.dumps(body), headers)
                response = connection.getresponse()
                status, reply = response.status, response.read()
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                status, reply = "hang" if isinstance(error, TimeoutError) else "lost connection", b""
            self.slowest_s = max(self.slowest_s, time.monotonic() - started)
            if status == expected:
                self.counts["requests"] += 1
                return json.loads(reply)
            if pause_s is None or status not in (*RETRIED, "lost connection"):
                self.faults.append(f"{tenant} asking {body['model']}: {status} {reply[:300]}")
                break
            self.counts[f"sent again after {status} {reply[:80].decode()}".strip()] += 1
            time.sleep(pause_s)
        return None

    def _check(self, tenant, body, reply):
        if list(reply.get("answers", ())) != list(body["questions"]):
            self.faults.append(f"{tenant}: no answers in {str(reply)[:300]}")
            return
        for name, answer in reply["answers"].items():
            model = answer.get("x_model", reply["model"])
            found, expected = flat(answer), flat(self._expected[id(body), model][name])
            self.counts[f"answers from {model}"] += 1
            if found.keys() != expected.keys() or any(abs(found[key] - expected[key]) > TOLERANCE for key in found):
                self.faults.append(f"{tenant}: {model} answered {found}, and on a quiet server {expected}")
            if tenant == "health" and model != "d1":
                self.faults.append(f"a local_only tenant was answered by {model}")
