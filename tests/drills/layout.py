"""The chart's large layout as processes. Each pod has a loopback address, and dnsmasq plays the headless Service."""

import json
import os
import signal
import tempfile
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import psutil

from tests.chart import config_of, render
from tests.drills.service import Service
from tests.harness import Gateway, is_running, wait_until
from tests.tools import free_port, is_listening, running, tool

FRONT_KEY, METRICS_KEY = "front-key", "metrics-key"
# The chart waits longer, for a slower control plane.
UNLIST_S = 2


class LargeLayout:
    """`config` is the chart's value of that name, with one local model, `d1`."""

    def __init__(self, config, environment, fronts=2, backends=3):
        self._environment = environment | {"DECISIOND_FRONT_KEY": FRONT_KEY, "DECISIOND_METRICS_KEY": METRICS_KEY}
        self._sizes = {"backend": backends, "proxy": 1, "front": fronts}
        self._port, self._dns_port = free_port(), free_port()
        self._addresses = (f"127.0.{1 + number // 250}.{2 + number % 250}" for number in count())
        self.services = {kind: Service(next(self._addresses), self._port) for kind in ("front", "proxy")}
        self.url = f"http://{self.services['front'].host}:{self._port}"
        self.pods = {kind: {} for kind in self._sizes}
        self._listed_backends = []
        self._stack = ExitStack()
        self._render(config)

    def __enter__(self):
        with self._stack as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self.targets_file, self._hosts = self.folder / "targets.json", self.folder / "hosts"
            self._hosts.touch()
            options = [
                "--conf-file=/dev/null",
                "--no-resolv",
                "--no-hosts",
                "--local=/local/",
                "--pid-file=",
                "--user=",
            ]
            listening = ["--listen-address=127.0.0.1", "--bind-interfaces", "-p", self._dns_port]
            self._dns = stack.enter_context(running(tool("dnsmasq"), "-d", *options, *listening, f"-H{self._hosts}"))
            wait_until(lambda: is_listening("127.0.0.1", self._dns_port), "dnsmasq")
            for service in self.services.values():
                stack.enter_context(service)
            for kind, size in self._sizes.items():
                for _ in range(size):
                    self._start(kind)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def gateways(self, *kinds):
        return [gateway for kind in kinds or ("front", "backend") for gateway in list(self.pods[kind].values())]

    def total(self, kind, name, **labels):
        return sum(gateway.metric(name, **labels) for gateway in self.gateways(kind))

    def reload(self, config):
        self._render(config)
        for kind in ("front", "backend"):
            for address, gateway in self.pods[kind].items():
                gateway.configure(**self._config(kind, address))

    def replace(self, kind, address, unlist_s=UNLIST_S):
        """As a rolling update does: a new pod is ready, the old one is unlisted, and then it is told to stop."""
        self._start(kind)
        self._listed(kind).remove(address)
        self._publish()
        time.sleep(unlist_s)
        old = self.pods[kind].pop(address)
        if kind == "proxy":
            old.send_signal(signal.SIGUSR1)
            assert old.wait(60) == 0
        else:
            children = psutil.Process(old.process.pid).children()
            old.process.terminate()
            assert old.wait() == 0 and not any(is_running(child.pid) for child in children), old.log[-5:]
            old.log.clear()
        self._publish()

    def kill(self, kind, address):
        """As when a node fails: the pod stays listed for a while."""
        self.pods[kind].pop(address).close()
        time.sleep(2 * UNLIST_S)
        self._listed(kind).remove(address)
        self._start(kind)

    def _render(self, config):
        proxy = {"nameserver": f"127.0.0.1:{self._dns_port}"}
        self._objects = render({"layout": "large", "config": config, "port": self._port, "proxy": proxy})

    def _config(self, kind, address):
        """As rendered, but for the addresses that only a cluster has."""
        config = config_of(self._objects, "decisiond-front" if kind == "front" else "decisiond-model-d1")
        text = json.dumps(config).replace("decisiond-proxy.test.svc.cluster.local", self.services["proxy"].host)
        return json.loads(text) | {"host": address}

    def _start(self, kind):
        address = next(self._addresses)
        if kind == "proxy":
            file = self.folder / "haproxy.cfg"
            file.write_text(self._objects["ConfigMap"]["decisiond-proxy"]["data"]["haproxy.cfg"])
            pod = self._stack.enter_context(running(tool("haproxy"), "-f", file, env=os.environ | {"POD_IP": address}))
            wait_until(lambda: is_listening(address, self._port), "haproxy")
            time.sleep(UNLIST_S)
        else:
            pod = self._stack.enter_context(Gateway(**self._config(kind, address), environment=self._environment))
            wait_until(lambda: pod.url)
            pod.default_headers = {"Authorization": f"Bearer {METRICS_KEY}"}
        self.pods[kind][address] = pod
        self._listed(kind).append(address)
        self._publish()

    def _listed(self, kind):
        return self._listed_backends if kind == "backend" else self.services[kind].pods

    def _publish(self):
        name = "decisiond-model-d1.test.svc.cluster.local"
        self._hosts.write_text("".join(f"{address} {name}\n" for address in self._listed_backends))
        self._dns.send_signal(signal.SIGHUP)
        targets = [
            {"targets": [f"{address}:{self._port}" for address in self.pods[kind]], "labels": {"component": kind}}
            for kind in ("front", "backend")
        ]
        (draft := self.folder / "draft").write_text(json.dumps(targets))
        draft.replace(self.targets_file)
