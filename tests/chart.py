"""The Helm chart, rendered."""

import json

import yaml

from tests.models.cache import REPOSITORY
from tests.tools import run

CHART = REPOSITORY / "deploy" / "helm" / "decisiond"
EXAMPLES = {path.stem: path for path in sorted(CHART.with_name("examples").glob("*.yaml"))}


def example(name):
    return yaml.safe_load(EXAMPLES[name].read_text())


def render(values):
    """By kind, and then by name."""
    text = run("helm", "template", "decisiond", CHART, "-n", "test", "-f", "-", input=json.dumps(values, default=str))
    objects = {}
    for each in filter(None, yaml.safe_load_all(text.stdout)):
        assert each["metadata"]["name"] not in objects.setdefault(each["kind"], {})
        objects[each["kind"]][each["metadata"]["name"]] = each
    return objects


def config_of(objects, name):
    return yaml.safe_load(objects["ConfigMap"][name]["data"]["config.yaml"])
