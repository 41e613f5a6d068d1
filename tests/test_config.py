import datetime
import re
from pathlib import Path

import pytest

from decisiond.config.keys import api_keys
from decisiond.config.loading import config_from_sources, demo_config, load_config
from decisiond.config.schema import (
    Config,
    HostedConfig,
    KnownAnswer,
    ModelConfig,
    QueueConfig,
    RouteConfig,
    StoreConfig,
    TenantConfig,
)
from decisiond.errors import StartupError

ROOT = Path(__file__).parent.parent
MANUAL = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in ("configuration", "routes", "tenants"))
DEMO = "models:\n  d1:\n    source: demo\n"
SECRET = "sk_live_4f9XbQ72mZ"


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "c.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path)

    return load


@pytest.fixture
def mistakes(load, tmp_path):
    def mistakes(content):
        with pytest.raises(StartupError) as caught:
            load(content)
        return [line.removeprefix(f"{tmp_path}/") for line in str(caught.value).splitlines()]

    return mistakes


def known(question, expect, state="text"):
    return f"{DEMO}    known_answers:\n      - state: {state}\n        question: {question}\n        expect: {expect}\n"


@pytest.mark.parametrize("path", sorted((ROOT / "config").glob("*.yaml")), ids=lambda path: path.name)
def test_examples_load(path):
    assert load_config(path).models


def test_the_manuals_examples_load(load):
    blocks = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)
    assert blocks
    assert all(load(block).models for block in blocks)


def test_the_manual_names_every_key():
    sections = (Config, ModelConfig, QueueConfig, KnownAnswer, TenantConfig, HostedConfig, RouteConfig, StoreConfig)
    assert [key for section in sections for key in section.model_fields if key not in MANUAL] == []


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        (DEMO + "    contxt: 100\n", 4, "models.d1: unknown key 'contxt'; did you mean 'context'?"),
        (DEMO + "    queue: {max_request: 1}\n", 4, "did you mean 'max_requests'"),
        (DEMO + "zzz: 1\n", 4, "the keys here are models, routes, default"),
        (DEMO + "    source: demo\n", 4, "repeated from line 3"),
        (DEMO + "port: many\n", 4, "whole number"),
        (DEMO + "port: true\n", 4, "whole number"),
        (DEMO + "port: 65536\n", 4, "65535"),
        (DEMO + "request_timeout_s: nan\n", 4, "finite"),
        (DEMO + "log_format: xml\n", 4, "'text' or 'json'"),
        (DEMO + "default: d2\n", 4, "one of d1"),
        (DEMO + "auth: none\ntenants: {a: {api_key_env: A}}\n", 4, "remove either"),
        (DEMO + "    context: 63\n", 4, "64"),
        (DEMO + "    context: 200\n    cache_tokens: 100\n", 5, "less than the context"),
        (DEMO + "    runtime: onnx\n", 4, "'auto', 'llama.cpp' or 'torch'"),
        (DEMO + "    precision: int8\n", 4, "'fp32', 'fp16', 'bf16' or 'fp8'"),
        (DEMO + "    precision: fp16\n    runtime: llama.cpp\n", 4, "only the PyTorch runner"),
        (DEMO + "    revision: abc\n", 4, "only a hub source"),
        (DEMO + "    release_date: soon\n", 4, "not a date"),
        (DEMO + "    devices: 0\n", 4, "not a list"),
        (DEMO + "    devices: []\n", 4, "at least one"),
        (DEMO + "    devices: [0, 0]\n", 4, "only cpu may repeat"),
        (DEMO + "    devices:\n      - cpu\n      - -1\n", 6, "devices[1]: not a device"),
        (DEMO + "\tcontext: 100\n", 4, "tab"),
        (DEMO + "   context: 100\n", 4, "not valid YAML"),
        (DEMO + "host: !env HOST\n", 4, "tags"),
        (DEMO + "    <<: 3\n", 4, "merges mappings only"),
        (DEMO + "# \x07\n", 4, "U+0007"),
        ((DEMO + "# café\n").encode("cp1252"), 4, "save the file as UTF-8"),
        (DEMO.encode("utf-16-le"), 1, "byte order mark"),
        (DEMO.encode("utf-32"), 1, "UTF-32"),
        ("# nothing\n", 1, "empty"),
        ("- a\n", 1, "not a mapping"),
        ("models: &m {a: *m}\n", 1, "its own anchor"),
        ("models: {}\n", 1, "at least one"),
        ("models:\n  d1: demo\n", 2, "not a mapping"),
        ("models:\n  '': {source: demo}\n", 2, "blank"),
        ("models:\n  d1:\n    threads: 1\n", 2, "'source' is missing"),
        ("models:\n  d1:\n    source: gone.gguf\n", 3, "no file at"),
        ("models:\n  d1:\n    source: ~nobody-at-all/m.gguf\n", 3, "no file at"),
        ("models:\n  d1:\n    source: d1\n", 3, "owner/repo"),
        (known("{type: noul}", "maybe"), 7, "one of false, true"),
        (known("{type: choice, criteria: {a: A, b: B}}", "c"), 7, "one of a, b"),
        (known("{type: score, criteria: [low, high]}", "2"), 7, "one of 0, 1"),
        (known("{type: rank}", "a"), 6, "noul, choice or score"),
        (known("{type: noul, critera: {}}", "true"), 6, "did you mean 'criteria'"),
        (known("{type: noul, criteria: {ture: a}}", "true"), 6, "'true' or 'false'"),
    ],
)
def test_a_mistake_has_its_line_and_remedy(mistakes, content, line, words):
    (message,) = mistakes(content)
    assert re.fullmatch(rf"c\.yaml:{line}: .+; .+", message)
    assert words in message


def test_mistakes_come_all_at_once_in_order(mistakes):
    found = mistakes("default: c\nmodels:\n  a: {source: a.gguf}\n  b: {source: demo, thread: 1}\nport: 1\nport: 2\n")
    assert [message.split(":")[1] for message in found] == ["1", "3", "4", "6"]


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"gone\.yaml:1: cannot be read"):
        load_config(tmp_path / "gone.yaml")


@pytest.mark.parametrize(
    "tenant",
    ["{api_key_env: %s-x}", "{api_key: %s}", "{api_key_env:%s}", "{%s}", "%s", "{api_key_env: *%s}", '{a: "%s}'],
)
def test_a_pasted_key_is_not_echoed(mistakes, tenant):
    assert SECRET not in "".join(mistakes(f"{DEMO}tenants:\n  support: {tenant % SECRET}\n"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-le", "utf-16-be"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    text = DEMO + "    description: |\n      café\n      決定\n"
    mark = "" if encoding == "utf-8-sig" else "\ufeff"
    assert load((mark + text.replace("\n", "\r\n")).encode(encoding)) == load(text)


@pytest.mark.parametrize("text", ["yes", "no", "1", "1.10", "1.5", "true", "010", "1e3", "2026-01-31", "12:30"])
def test_names_and_keys_stay_as_typed(load, text):
    config = load(f"default: {text}\nmodels:\n  {text}:\n    source: a/b\n    revision: {text}\n")
    assert config.default == config.models[text].revision == text
    (answer,) = load(known(f"{{type: choice, criteria: {{{text}: A, b: B}}}}", text)).models["d1"].known_answers
    assert answer.expect == answer.expected_key == answer.question.to_question().keys[0] == text


def test_a_state_keeps_its_meaning(load):
    state = "{on: 2026-01-31, country: NO, zip: 01234, version: 1.10, count: 3, paid: false, note: null, id: '7'}"
    content = known("{type: noul, criteria: {true: yes, false: no}}", "false", state)
    (answer,) = load(content).models["d1"].known_answers
    text = {"on": "2026-01-31", "country": "NO", "zip": "01234", "version": "1.10", "id": "7"}
    assert answer.state == text | {"count": 3, "paid": False, "note": None}
    assert answer.question.options() == {"true": "yes", "false": "no"}
    assert answer.expect is False
    assert answer.expected_key == "false"


def test_typed_fields_are_read_from_their_text(load):
    extra = "    release_date: 2026-01-31\n    truncate: yes\n    queue: {max_tokens: 1_000}\n    stuck_after_s: 0.50\n"
    model = load(known("{type: score, criteria: [low, high]}", 1) + extra).models["d1"]
    assert (model.release_date, model.truncate) == (datetime.date(2026, 1, 31), True)
    assert (model.queue.max_tokens, model.stuck_after_s) == (1000, 0.5)
    assert (model.known_answers[0].expect, model.known_answers[0].expected_key) == (1, "1")


def test_merges_yield_to_own_keys_and_to_earlier_merges(load):
    models = load(
        "models:\n  a: &a {source: demo, threads: 1, context: 100}\n  b: &b {<<: *a, threads: 2}\n"
        "  c: {context: 200, <<: [*b, *a]}\n"
    ).models
    assert [(model.threads, model.context) for model in models.values()] == [(1, 100), (2, 100), (2, 200)]


def test_files_are_found_beside_the_configuration_and_at_home(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    for name in ("a.gguf", "home/b.gguf", "home/c", "demo"):
        (tmp_path / name).touch()
    config = load("models: {a: {source: a.gguf}, b: {source: ~/b.gguf}, c: {source: home/c}, d: {source: demo}}")
    expected = [f"{tmp_path}/a.gguf", f"{tmp_path}/home/b.gguf", f"{tmp_path}/home/c", "demo"]
    assert [model.source for model in config.models.values()] == expected


def test_a_projector_is_a_file_beside_the_configuration_or_none(load, mistakes, tmp_path):
    (tmp_path / "eyes").touch()
    config = load("models: {a: {source: a/b, projector: eyes}, b: {source: a/b, projector: none}, c: {source: a/b}}")
    assert [model.projector for model in config.models.values()] == [f"{tmp_path}/eyes", "none", None]
    (mistake,) = mistakes(DEMO + "    projector: gone.gguf\n")
    assert mistake.startswith(f"c.yaml:4: models.d1.projector: there is no file at {tmp_path}/gone.gguf")


def test_the_command_line_names_its_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d1.2.gguf").touch()
    Path("lr=3.gguf").touch()
    config = config_from_sources(["demo", "LiquidAI/d1-3B-GGUF:Q8_0", "d1.2.gguf", "liquid/d1=a/b", "lr=3.gguf"])
    assert {name: model.source for name, model in config.models.items()} == {
        "demo": "demo",
        "d1-3B": "LiquidAI/d1-3B-GGUF:Q8_0",
        "d1.2": f"{tmp_path}/d1.2.gguf",
        "liquid/d1": "a/b",
        "lr=3": f"{tmp_path}/lr=3.gguf",
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "no model"),
        (["a/b:Q8_0", "a/b:F16"], "two models are named 'b'"),
        (["gone.gguf"], "no file at"),
        (["=demo"], "blank"),
        (["what"], "^what: neither a file nor a repository"),
    ],
)
def test_command_line_mistakes(arguments, words):
    with pytest.raises(StartupError, match=words):
        config_from_sources(arguments)


def with_tenants(auth="keys", **variables):
    tenants = {name: {"api_key_env": variable} for name, variable in variables.items()}
    return Config(models={"demo": {"source": "demo"}}, tenants=tenants, auth=auth)


def test_keys_come_from_the_environment():
    environ = {"A_KEY": "one\n", "DECISIOND_API_KEY": "two"}
    assert api_keys(with_tenants(a="A_KEY"), "0.0.0.0", environ) == {"a": "one", "default": "two"}
    assert api_keys(with_tenants(a="DECISIOND_API_KEY"), "0.0.0.0", environ) == {"a": "two"}


@pytest.mark.parametrize(
    ("config", "environ", "words"),
    [
        (with_tenants(a="A_KEY"), {}, "A_KEY is unset or blank"),
        (with_tenants(a=SECRET), {}, "not the key itself"),
        (with_tenants(), {"DECISIOND_API_KEY": " \n"}, "DECISIOND_API_KEY is unset or blank"),
        (with_tenants(a="A"), {"A": f"{SECRET}\nmore"}, "one line of ASCII"),
        (with_tenants(a="A", b="B"), {"A": SECRET, "B": f"{SECRET}\n"}, "'a' and 'b' have the same key"),
        (with_tenants(default="A"), {"A": "one", "DECISIOND_API_KEY": SECRET}, "has one already"),
        (with_tenants(auth="none"), {"DECISIOND_API_KEY": SECRET}, "would ignore it"),
    ],
)
def test_key_mistakes_never_show_the_key(config, environ, words):
    with pytest.raises(StartupError, match=words) as caught:
        api_keys(config, "127.0.0.1", environ)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("host", ["", "0.0.0.0", "::", "192.0.2.1", "localhost.example"])
def test_an_open_address_needs_keys_or_auth_none(host):
    with pytest.raises(StartupError, match="auth: none"):
        api_keys(with_tenants(), host, {})
    assert api_keys(with_tenants(auth="none"), host, {}) == {}


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_loopback_needs_no_keys(host):
    assert api_keys(with_tenants(), host, {}) == {}


def test_the_demo_and_its_file_serve_the_same_models():
    for config in demo_config(), load_config(ROOT / "config" / "demo.yaml"):
        models = {name: (model.source, model.load) for name, model in config.models.items()}
        assert models == {"demo": ("demo", "at_start"), "smollm2": ("smollm2", "on_demand")}
        assert config.default == "demo"
