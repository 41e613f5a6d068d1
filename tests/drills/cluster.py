"""Installs, upgrades and rolls back both layouts on a real kube-apiserver, in a `restricted` namespace. No pod runs."""

import json
import os
import secrets
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.chart import CHART, EXAMPLES
from tests.harness import wait_until
from tests.tools import free_port, run, running, tool

# It stands in for the Prometheus Operator's, and checks no field.
SERVICE_MONITORS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"plural": "servicemonitors", "kind": "ServiceMonitor"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}


def start_api_server(stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    token, port = secrets.token_hex(16), free_port()
    etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "key", "2048")
    urls = [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}", f"--listen-peer-urls={peers}"]
    stack.enter_context(running(tool("etcd"), "--data-dir=etcd", *urls, cwd=folder))
    options = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "cert-dir": "certs",
        "token-auth-file": "tokens.csv",
        "service-cluster-ip-range": "10.96.0.0/24",
        "service-account-issuer": "https://localhost",
        "service-account-key-file": "key",
        "service-account-signing-key-file": "key",
    }
    stack.enter_context(
        running(tool("kube-apiserver"), *(f"--{name}={value}" for name, value in options.items()), cwd=folder)
    )
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "certs" / "apiserver.crt")}
    config = {
        "clusters": [{"name": "drill", "cluster": cluster}],
        "users": [{"name": "drill", "user": {"token": token}}],
        "contexts": [{"name": "drill", "context": {"cluster": "drill", "user": "drill"}}],
        "current-context": "drill",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(config))
    os.environ["KUBECONFIG"] = str(folder / "kubeconfig")
    ready = [tool("kubectl"), "get", "--raw", "/readyz"]
    wait_until(lambda: subprocess.run(ready, capture_output=True).returncode == 0, "the API server")


def quietly(*command, **options):
    result = run(*command, **options)
    assert not result.stderr.strip(), result.stderr
    return result.stdout


def exercise(layout, other):
    def deployments():
        listed = json.loads(quietly("kubectl", "get", "deployments", "-n", layout, "-o", "json"))["items"]
        return {each["metadata"]["name"]: each["spec"]["template"] for each in listed}

    quietly("kubectl", "create", "namespace", layout)
    levels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
    quietly("kubectl", "label", "namespace", layout, *levels)
    release = ["gw", CHART, "-n", layout, "-f", EXAMPLES[layout]]
    strictly = ["kubectl", "apply", "-n", layout, "--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    quietly(*strictly, "-f", "-", input=quietly("helm", "template", *release))
    quietly("helm", "install", *release)
    installed = deployments()
    for upgrade in ["--set", "images.cpu=decisiond:2,images.cuda=decisiond:2-cuda"], ["-f", EXAMPLES[other]]:
        quietly("helm", "upgrade", *release[: 4 if "-f" in upgrade else None], *upgrade)
        assert deployments() != installed
        quietly("helm", "rollback", "gw", "1", "-n", layout)
        assert deployments() == installed
    print(f"{layout}: {', '.join(installed)} installed, upgraded, changed to {other} and rolled back, with no warning")


def main():
    with ExitStack() as stack:
        start_api_server(stack)
        quietly("kubectl", "apply", "-f", "-", input=json.dumps(SERVICE_MONITORS))
        quietly("kubectl", "wait", "--for=condition=established", "crd/servicemonitors.monitoring.coreos.com")
        exercise("small", "large")
        exercise("large", "small")


if __name__ == "__main__":
    main()
