"""A real Prometheus that scrapes a layout, and is asked every panel's query."""

import json
import math
import re
import time
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlencode

from grafana.__main__ import FOLDER
from tests.drills.layout import METRICS_KEY
from tests.harness import wait_until
from tests.tools import free_port, is_listening, running, tool


@contextmanager
def scraping(layout):
    """Gives its URL."""
    job = {
        "job_name": "decisiond",
        "authorization": {"credentials": METRICS_KEY},
        "file_sd_configs": [{"files": [str(layout.targets_file)], "refresh_interval": "2s"}],
    }
    config = {
        "global": {"scrape_interval": "5s", "evaluation_interval": "5s"},
        "rule_files": [str(FOLDER.with_name("rules.yaml"))],
        "scrape_configs": [job],
    }
    (file := layout.folder / "prometheus.yaml").write_text(json.dumps(config))
    port = free_port()
    options = [
        f"--config.file={file}",
        f"--storage.tsdb.path={layout.folder}/tsdb",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with running(tool("prometheus"), *options):
        wait_until(lambda: is_listening("127.0.0.1", port), "Prometheus")
        yield f"http://127.0.0.1:{port}"


def series_of(url, query, since):
    """The labels of each series that has a number in it."""
    filled = re.sub(r"\$[a-z]+", ".*", query.replace("$__rate_interval", "1m"))
    fields = urlencode({"query": filled, "start": since, "end": time.time(), "step": 5})
    result = json.load(urllib.request.urlopen(f"{url}/api/v1/query_range?{fields}"))["data"]["result"]
    return [each["metric"] for each in result if any(math.isfinite(float(value)) for _, value in each["values"])]


def panel_queries():
    """Variables' queries too."""
    for file in sorted(FOLDER.iterdir()):
        board = json.loads(file.read_text())
        for panel in board["panels"]:
            yield from ((f"{file.stem}: {panel['title']}", target["expr"]) for target in panel["targets"])
        for variable in board["templating"]["list"]:
            if found := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
                yield f"{file.stem}: ${variable['name']}", found[1]
