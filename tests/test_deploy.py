"""The chart, the images, the rules and the dashboards, as far as they can be checked without a cluster."""

import json
import os
import re

import pytest
import yaml

from decisiond.cli import main
from grafana.__main__ import FOLDER, rendered
from grafana.boards import BOARDS
from tests.chart import CHART, EXAMPLES, config_of, example, render
from tests.models.cache import REPOSITORY
from tests.tools import run

RULES = REPOSITORY / "grafana" / "rules.yaml"
ALERTS = [
    rule["alert"] for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"] if "alert" in rule
]
D1 = {"d1": {"source": "LiquidAI/d1-3B-GGUF:Q8_0"}}


def pod(objects, name):
    return objects["Deployment"][name]["spec"]["template"]


def keys_of(objects, name):
    return {each["name"] for each in pod(objects, name)["spec"]["containers"][0]["env"] if "valueFrom" in each}


@pytest.mark.parametrize("layout", EXAMPLES)
def test_the_chart_lints_and_each_configuration_that_it_renders_is_valid(layout, tmp_path):
    run("helm", "lint", "--strict", CHART, "-f", EXAMPLES[layout])
    for config_map in render(example(layout))["ConfigMap"].values():
        ((name, text),) = config_map["data"].items()
        (tmp_path / name).write_text(text)
        if name == "haproxy.cfg":
            checked = run("haproxy", "-c", "-dW", "-f", tmp_path / name, env=os.environ | {"POD_IP": "127.0.0.1"})
            assert "WARNING" not in checked.stderr
        else:
            assert main(["check", str(tmp_path / name)]) == 0


def test_it_is_closed_by_default_and_a_pod_gets_only_its_own_keys():
    assert "DECISIOND_API_KEY" in keys_of(render({"config": {"models": D1}}), "decisiond")
    assert "DECISIOND_API_KEY" not in keys_of(render({"config": {"models": D1, "auth": "none"}}), "decisiond")
    large = render(example("large"))
    assert keys_of(large, "decisiond-model-d1") == {"DECISIOND_FRONT_KEY", "DECISIOND_METRICS_KEY", "HF_TOKEN"}
    assert {"SUPPORT_KEY", "LIQUID_API_KEY", "VALKEY_PASSWORD"} < keys_of(large, "decisiond-front")
    open_front = render({"layout": "large", "config": {"models": D1, "auth": "none"}})
    assert "auth" not in config_of(open_front, "decisiond-model-d1")


def test_each_model_has_its_own_gpus_and_scaling():
    large = render(example("large"))
    d1, laya = (pod(large, f"decisiond-model-{name}")["spec"]["containers"][0] for name in ("d1", "laya"))
    assert d1["resources"]["limits"] == {"nvidia.com/gpu": 1} and d1["image"].endswith("-cuda")
    assert laya["resources"]["limits"] == {"cpu": "2"} and not laya["image"].endswith("-cuda")
    assert config_of(large, "decisiond-model-d1")["models"]["d1"]["devices"] == [0]
    assert set(large["HorizontalPodAutoscaler"]) == {"decisiond-model-d1", "decisiond-front"}
    assert "replicas" not in large["Deployment"]["decisiond-model-d1"]["spec"]


def test_the_small_layout_names_its_gpus_so_that_no_model_quietly_runs_on_the_cpu():
    models = D1 | {"slow": D1["d1"] | {"devices": ["cpu"]}, "far": {"provider": "liquid"}}
    rendered = config_of(render({"config": {"models": models}, "workers": {"gpus": 2}}), "decisiond")["models"]
    assert {name: each.get("devices") for name, each in rendered.items()} == {
        "d1": [0, 1],
        "slow": ["cpu"],
        "far": None,
    }


@pytest.mark.parametrize(("layout", "name"), [("small", "decisiond"), ("large", "decisiond-model-d1")])
def test_a_pytorch_worker_gets_its_settings_and_a_persistent_directory_for_compiled_code(layout, name):
    settings = {"runtime": "torch", "precision": "fp8"}
    workers = {"gpus": 1, "cacheClaim": "models"}
    objects = render({"layout": layout, "config": {"models": {"d1": D1["d1"] | settings}}, "workers": workers})
    assert settings.items() <= config_of(objects, name)["models"]["d1"].items()
    spec = pod(objects, name)["spec"]
    (container,) = spec["containers"]
    (directory,) = [variable["value"] for variable in container["env"] if variable["name"] == "XDG_CACHE_HOME"]
    (mount,) = [mount for mount in container["volumeMounts"] if mount["mountPath"] == directory]
    assert not mount.get("readOnly")
    assert {"name": mount["name"], "persistentVolumeClaim": {"claimName": "models"}} in spec["volumes"]


def test_a_given_cpu_limit_stands_and_a_new_backend_outwaits_cached_dns():
    large = render({"layout": "large", "config": {"models": D1}, "workers": {"resources": {"limits": {"cpu": "8"}}}})
    assert pod(large, "decisiond-model-d1")["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "8"}
    assert large["Deployment"]["decisiond-model-d1"]["spec"]["minReadySeconds"] > 30


def test_the_grace_period_covers_the_longest_request_and_only_fixed_settings_restart_a_pod():
    def spec(**config):
        return pod(render({"config": {"models": D1, **config}}), "decisiond")

    assert spec(routes={"slow": {"targets": ["d1"], "timeout_s": 600.5}})["spec"]["terminationGracePeriodSeconds"] > 611
    assert spec() == spec(default="d1") != spec(store={"url": "redis://valkey"})


def test_any_model_names_give_valid_and_distinct_objects():
    names = ["liquid/d1.2", "Liquid/D1.2", "模型", "x" * 80, "front", "1"]
    objects = render({"layout": "large", "config": {"models": dict.fromkeys(names, D1["d1"])}})
    assert len(objects["Service"]) == len(names) + 2
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", name) for name in objects["Service"])
    assert {model["model"] for model in config_of(objects, "decisiond-front")["models"].values()} == set(names)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"config": {}}, "config.models is empty"),
        ({"config": {"models": D1, "tenants": {"a": {"api_key_env": "A", "budget": {"usd": 1}}}}}, "Valkey"),
        ({"layout": "large", "config": {"models": D1, "tenants": {"a": {"requests_per_minute": 1}}}}, "Valkey"),
        ({"layout": "large", "config": {"models": D1}, "workersByModel": {"d2": {}}}, "workersByModel has d2"),
        ({"config": {"models": D1}, "workers": {"gpu": 1}}, "gpu"),
        ({"config": {"models": D1, "port": 80}}, "port"),
    ],
)
def test_the_chart_refuses(values, message):
    with pytest.raises(AssertionError, match=message):
        render(values)


def test_the_dockerfiles_lint_and_have_the_pinned_llama_cpp():
    pinned = re.search(
        r"llama-cpp-python==[\d.]+", (REPOSITORY / "workers/decisiond_worker/requirements.txt").read_text()
    )[0]
    for file in REPOSITORY.glob("deploy/Dockerfile*"):
        run("hadolint", file)
        assert pinned in file.read_text() and "\nUSER 10001\n" in file.read_text()


def test_every_alert_is_seen_to_fire_and_not_to_and_has_a_runbook_entry():
    run("promtool", "test", "rules", RULES.with_suffix(".test.yaml"))
    tests = yaml.safe_load(RULES.with_suffix(".test.yaml").read_text())["tests"]
    seen = {(each["alertname"], bool(each["exp_alerts"])) for test in tests for each in test["alert_rule_test"]}
    assert seen == {(alert, fires) for alert in ALERTS for fires in (True, False)}
    assert re.findall(r"^## (\w+)$", (REPOSITORY / "docs" / "runbook.md").read_text(), re.MULTILINE) == ALERTS


def test_the_committed_dashboards_are_those_of_the_code():
    assert {file.stem: json.loads(file.read_text()) for file in FOLDER.iterdir()} == {
        board.uid: json.loads(rendered(board)) for board in BOARDS
    }
