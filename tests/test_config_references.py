"""Mistakes in hosted models, routes and tenants."""

import pytest

from decisiond.config.loading import load_config
from decisiond.errors import StartupError

MODELS = """models:
  d1: {source: demo}
  lazy: {source: demo, load: on_demand}
"""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("  h: {provider: liquid, model: d1.2}", "'api_key_env' is missing"),
        ("  h: {provider: liquid, modle: d1.2}", "did you mean 'model'"),
        ("  h: {provider: liqid}", "'liquid'"),
        ("  h: {provider: liquid, model: d1.2, api_key_env: K, local: true}", "not your own server"),
        ("  h: {provider: systemone}", "'base_url' is missing"),
        ("  h: {provider: systemone, base_url: 'http://a/v1'}", "remove that part"),
        ("  h: {provider: systemone, base_url: 'http://me:pw@a'}", "holds credentials"),
        ("routes: {r: {targets: [d1, d2]}}", "names no model; write one of d1, lazy"),
        ("routes: {d1: {targets: [d1]}}", "a model has this name too"),
        ("routes: {r: {targets: [d1], escalate: {below_confidance: 0.5, to: d1}}}", "did you mean 'below_confidence'"),
        ("routes: {r: {targets: [d1], canary: {to: lazy, share: 10}}}", "less than or equal to 1"),
        ("routes: {r: {targets: [d1], shadow: {to: lazy, share: 1}}}", "at_start"),
        ("tenants: {a: {api_key_env: K, models: [d2]}}", "names no model or route"),
        ("memory_budget: {cpu: plenty}", "not a size"),
        ("store: {url: 'http://a'}", "not a Redis or Valkey URL"),
        ("tenants: {a: {api_key_env: K, budget: {usd: 5}}}\n", None),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, line, message):
    file = tmp_path / "config.yaml"
    unpriced = "" if message else "  h: {provider: systemone, base_url: 'http://a'}\n"
    file.write_text(MODELS + unpriced + line)
    with pytest.raises(StartupError) as error:
        load_config(file)
    assert (message or "usd_per_million_tokens") in str(error.value)
    assert str(error.value).startswith(f"{file}:{4 + bool(unpriced)}:")
