import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from decisiond.errors import StartupError
from decisiond.sources import ModelFiles, demo, fetch
from decisiond.sources.names import HubSource, choose_file, choose_projector

D1 = ["README.md", "d1-3B-Q4_K_M.gguf", "d1-3B-Q8_0.gguf", "d1-3B-BF16.gguf", "mmproj-d1-3B-Q8_0.gguf"]
SPLIT = [f"Q6_K/big-Q6_K-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
OLD, NEW = "a" * 40, "b" * 40

FETCH_EACH = """
import json, os, sys
from decisiond.errors import StartupError
from decisiond.sources import fetch

os.environ["DECISIOND_WORKER_PYTHON"] = sys.argv[1]
for argument in sys.argv[2:]:
    source, _, revision = argument.partition("@")
    try:
        files = fetch(source, revision or None, os.environ.get("PROJECTOR"))
        print(json.dumps(" + ".join(path.read_text() for path in (files.model, files.projector) if path)))
    except StartupError as error:
        print(json.dumps(str(error)))
assert not {"numpy", "llama_cpp"} & set(sys.modules)
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        is_listing = self.path.startswith("/api/models/")
        owner, name, *rest = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/", 4)
        repository, revision = f"{owner}/{name}", rest[1] if len(rest) > 1 else "main"
        commit = hub.main if revision == "main" else revision
        if repository not in hub.repositories:
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif commit not in (OLD, NEW, demo.FLAN_T5.revision, demo.SMOLLM2.revision):
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif is_listing:
            siblings = [{"rfilename": file} for file in hub.repositories[repository]]
            self.reply(200, {}, json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode())
        elif name == "gated":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            body = f"GGUF {rest[2]} {commit[0]}".encode()
            self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


class Hub(ThreadingHTTPServer):
    """A stand-in for the hub. Each file holds its own name and the first letter of its commit."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.home, self.main, self.requests = home, OLD, []
        self.repositories = {"o/d1": D1, "o/gated": D1, "o/one": ["one-F16.gguf"], "o/big": SPLIT}
        self.repositories |= {demo.FLAN_T5.repository: [], demo.SMOLLM2.repository: []}

    def fetch(self, *sources, converter=sys.executable, **variables):
        """In a process of its own, since huggingface_hub reads its environment once."""
        self.requests.clear()
        variables |= {"HF_HOME": str(self.home), "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        result = subprocess.run(
            [sys.executable, "-c", FETCH_EACH, converter, *sources],
            env=inherited | variables | {"no_proxy": "127.0.0.1"},
            cwd=Path(__file__).parent.parent,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()


@pytest.mark.parametrize(
    ("names", "quant", "expected"),
    [
        (D1, None, "d1-3B-Q8_0.gguf"),
        (D1, "q4_k_m", "d1-3B-Q4_K_M.gguf"),
        ([*D1, "d1-3B.f16.gguf"], "F16", "d1-3B.f16.gguf"),
        ([*D1, "d1_3b_q4_k.gguf"], "Q4_K", "d1_3b_q4_k.gguf"),
        (["m-F16.gguf", "mmproj-m-Q8_0.gguf"], None, "m-F16.gguf"),
        (SPLIT[::-1], None, SPLIT[0]),
    ],
)
def test_the_quant_picks_the_file(names, quant, expected):
    assert choose_file(HubSource("o/r", quant), names) == expected


@pytest.mark.parametrize(
    ("names", "quant", "words"),
    [
        (D1, "F16", "no F16 .* d1-3B-BF16.gguf, d1-3B-Q4_K_M.gguf, d1-3B-Q8_0.gguf$"),
        (D1, "Q4_K", "no Q4_K "),
        (["m-F16.gguf", "m-Q4_0.gguf"], None, "m-F16.gguf, m-Q4_0.gguf"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], "Q8_0", "2 Q8_0 models"),
        (["model.safetensors"], None, "o/r-GGUF"),
    ],
)
def test_an_unclear_choice_lists_the_files(names, quant, words):
    with pytest.raises(StartupError, match=words):
        choose_file(HubSource("o/r", quant), names)


def test_a_file_is_its_own_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("weights").write_bytes(b"GGUF")
    assert fetch("weights", None) == ModelFiles(tmp_path / "weights", None)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m.gguf", None, "no file at"),
        ("m.gguf", b"", "not a GGUF file"),
        ("m.gguf", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.safetensors", b'\x10\0\0\0\0\0\0\0{"__metadata__"', "safetensors, not GGUF"),
        ("m-00001-of-00002.gguf", b"GGUF", "m-00002-of-00002.gguf cannot be read"),
    ],
)
def test_a_file_that_is_no_model_is_explained(tmp_path, name, content, words):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(StartupError, match=words):
        fetch(str(tmp_path / name), None)


def test_what_was_fetched_once_needs_no_network(hub):
    sources = ["o/d1:Q4_K_M", "o/d1", "o/one", "o/big:q6_k", f"o/d1:Q8_0@{NEW}"]
    seeing = "d1-3B-{0}.gguf {1} + GGUF mmproj-d1-3B-Q8_0.gguf {1}".format
    files = [seeing("Q4_K_M", "a"), seeing("Q8_0", "a"), "one-F16.gguf a", f"{SPLIT[0]} a", seeing("Q8_0", "b")]
    expected = [f"GGUF {file}" for file in files]
    assert hub.fetch(*sources) == expected
    assert len(list(hub.home.rglob("big-*.gguf"))) == 3

    hub.main = NEW
    assert hub.fetch("o/d1:BF16") == ["GGUF " + seeing("BF16", "b")]
    assert hub.fetch(*sources) == expected
    assert hub.requests == []


def test_an_interrupted_split_download_is_finished(hub):
    hub.fetch("o/big")
    (last,) = hub.home.rglob("*00003-of-00003.gguf")
    last.unlink()
    assert hub.fetch("o/big") == [f"GGUF {SPLIT[0]} a"]
    assert last.is_file()


def fill_cache(hub, *names):
    folder = hub.home / "hub/models--o--d1"
    for name, text in {"refs/main": OLD, **{f"snapshots/{OLD}/{name}": "GGUF cached" for name in names}}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_model_cached_without_its_projector_is_not_served_as_text_only(hub):
    fill_cache(hub, "d1-3B-Q8_0.gguf")
    assert "`projector: none`" in hub.fetch("o/d1", HF_HUB_OFFLINE="1")[0]
    assert hub.fetch("o/d1", PROJECTOR="none") == ["GGUF cached"]
    assert hub.requests == []

    hub.main = NEW
    expected = ["GGUF cached + GGUF mmproj-d1-3B-Q8_0.gguf a"]
    assert hub.fetch("o/d1") == expected
    next(hub.home.glob("hub/**/mmproj*.gguf")).unlink()
    assert hub.fetch("o/d1") == expected


@pytest.mark.parametrize(
    ("model", "names", "expected"),
    [
        ("m-BF16.gguf", ["mmproj-Q8_0.gguf", "mmproj-bf16.gguf"], "mmproj-bf16.gguf"),
        ("m-Q4_K_M.gguf", ["mmproj-m-F16.gguf", "mmproj-m-Q8_0.gguf"], "mmproj-m-Q8_0.gguf"),
        ("m-Q4_K_M.gguf", ["mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
        ("b-Q8_0.gguf", ["mmproj-a-Q8_0.gguf", "mmproj-b-F16.gguf"], "mmproj-b-F16.gguf"),
        ("m.gguf", ["vision/mmproj.gguf", "mmproj.md"], "vision/mmproj.gguf"),
        ("m.gguf", ["m.gguf"], None),
    ],
)
def test_the_quant_picks_the_projector(model, names, expected):
    assert choose_projector("o/r", model, names) == expected


def test_an_unclear_projector_is_not_guessed():
    with pytest.raises(StartupError, match=r"mmproj-a\.gguf, mmproj-b\.gguf"):
        choose_projector("o/r", "m.gguf", ["mmproj-a.gguf", "mmproj-b.gguf"])


@pytest.mark.parametrize("sibling", ["m.mmproj.gguf", "mmproj-m.gguf"])
def test_a_files_projector_lies_beside_it_unless_named(tmp_path, sibling):
    model, other = tmp_path / "m.gguf", tmp_path / "mmproj-other.gguf"
    for path in (model, other, tmp_path / sibling):
        path.write_bytes(b"GGUF")
    found = [fetch(str(model), None, projector).projector for projector in (None, "none", str(other))]
    assert found == [tmp_path / sibling, None, other]
    other.write_bytes(b"text")
    with pytest.raises(StartupError, match="not a GGUF file"):
        fetch(str(model), None, str(other))


def test_a_cache_filled_by_another_program_serves_only_its_own_quant(hub):
    fill_cache(hub, "d1-3B-BF16.gguf", "mmproj-d1-3B-Q8_0.gguf")
    cached, *others = hub.fetch("o/d1:bf16", "o/d1:F16", "o/d1", f"o/d1:BF16@{NEW}", HF_HUB_OFFLINE="1")
    assert cached == "GGUF cached + GGUF cached"
    assert ["HF_HUB_OFFLINE" in message for message in others] == [True] * 3
    assert hub.requests == []


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_timeout_too_large_for_the_operating_system_does_not_fail_a_download(hub, variable):
    assert hub.fetch("o/one", **{variable: "1500000000"}) == ["GGUF one-F16.gguf a"]


def test_the_hubs_refusals_are_one_line_each(hub):
    messages = hub.fetch("o/gone", "o/gated", "o/d1@v9")
    hub.shutdown()
    hub.server_close()
    messages += hub.fetch("o/d1")
    for message, words in zip(messages, ["no repository", "is gated", "no revision v9", "network"], strict=True):
        assert words in message
        assert "\n" not in message


@pytest.mark.parametrize(
    ("source", "repository", "tokenizer"),
    [
        ("demo", "google/flan-t5-base", "spiece.model"),
        ("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json tokenizer_config.json"),
    ],
)
def test_a_demo_model_is_converted_once(hub, tmp_path, source, repository, tokenizer):
    converter = tmp_path / "python"
    converter.write_text("#!/bin/sh\necho 'disk full' >&2; exit 1\n")
    converter.chmod(0o755)
    assert f"cannot convert {repository} (disk full)" in hub.fetch(source, converter=str(converter))[0]

    converter.write_text('#!/bin/sh\ncd "$4" && echo GGUF "$3" * > "$5"\n')
    expected = [f"GGUF decisiond_worker.convert config.json model.safetensors {tokenizer}\n"]
    assert hub.fetch(source, converter=str(converter)) == expected
    converter.unlink()
    assert hub.fetch(source, converter=str(converter)) == expected
    assert hub.requests == []
