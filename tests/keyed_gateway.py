"""A gateway with keys, a local model, hosted ones and routes, for the tests of what people use."""

from contextlib import contextmanager

from tests.harness import Gateway
from tests.models import tiny_model, tiny_projector
from tests.stand_in import ENVIRONMENT, StandIn

OPEN_KEY, PRIVATE_KEY = "open-key-1234", "private-key-5678"
ROUTES = {
    "fallback": {"targets": ["d1", "hosted"]},
    "canary": {"targets": ["d1"], "canary": {"to": "hosted", "share": 1}},
    "escalating": {"targets": ["d1"], "escalate": {"below_confidence": 1, "to": "hosted"}},
}
TOO_LONG_FOR_D1 = "word " * 1500


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@contextmanager
def keyed_gateway():
    tenants = {
        "open": {"api_key_env": "OPEN"},
        "private": {"api_key_env": "PRIVATE", "local_only": True, "models": ["fallback"]},
    }
    environment = ENVIRONMENT | {"OPEN": OPEN_KEY, "PRIVATE": PRIVATE_KEY}
    d1 = {"source": tiny_model("lfm2-d1"), "threads": 1, "context": 1024}
    with StandIn("liquid") as host:
        models = {
            "d1": d1 | {"projector": tiny_projector("lfm2-d1")},
            "spare": d1 | {"load": "on_demand"},
            "hosted": host.config(),
            "fragile": host.config(),
        }
        with Gateway(models, routes=ROUTES, default="d1", tenants=tenants, environment=environment) as gateway:
            gateway.default_headers = bearer(OPEN_KEY)
            yield gateway, host
