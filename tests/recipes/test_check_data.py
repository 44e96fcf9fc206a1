"""`campaign check` reads the first rows, and data sets come from a hub on the loopback interface."""

import gzip
import hashlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from campaign.base.errors import BadInput
from campaign.report.data_preview import preview_data, show_row
from campaign.spec.load import load_plan
from tests.recipes.stages import write_rows
from tests.recipes.test_encoding import CHATML
from tests.recipes.test_formats import FORMS, ROWS, jsonl, write_llmc
from tests.recipes.test_row_shapes import CHAT

pytestmark = pytest.mark.torch

COMMIT = "c0" * 20
FILES = {
    "README.md": b"# Chats\n",
    "data/train-00000-of-00001.parquet": FORMS["a.parquet"](ROWS),
    "data/test-00000-of-00001.parquet": FORMS["a.parquet"](ROWS[:2]),
    "raw/big.jsonl": b"not wanted\n",
}


def plan(folder, data, recipe="sft", others=(), after=(), **arguments):
    stage = {"recipe": recipe, "inputs": {"data": str(data)}, "with": arguments, "after": list(after)}
    (folder / "c.yaml").write_text(json.dumps({"name": "c", "stages": {**dict(others), "s": stage}}))
    return load_plan(folder / "c.yaml", None, ())


def test_check_names_a_bad_row_and_the_columns_that_are_not_learned(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"question": "a", "answer": "b", "why": "c"}, {"question": "a"}])
    with pytest.raises(BadInput, match=f"s: {path}:2: it needs a `completion`"):
        preview_data(plan(tmp_path, path))
    assert preview_data(plan(tmp_path, path, "grpo"))["s"] == ["data: read the first 2 rows of a.jsonl"]
    rewritten = plan(tmp_path, path, others={"prepare": {"command": "true"}}, after=["prepare"])
    assert preview_data(rewritten)["s"][0].startswith("warning: unless")
    write_rows(path, [{"question": "a", "answer": "b", "why": "c"}])
    assert preview_data(plan(tmp_path, path))["s"][1] == "data: not learned from: `why`"


def test_check_reads_only_the_start_and_writes_nothing(tmp_path):
    rows = [{"text": f"{number} " * 400} for number in range(3000)]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(jsonl(rows), 1)[:-100])
    assert "first 100 rows" in preview_data(plan(tmp_path, "a.jsonl.gz", "pretrain"))["s"][0]
    assert sorted(os.listdir(tmp_path)) == ["a.jsonl.gz", "c.yaml"]
    with pytest.raises(BadInput, match="needs text in `body`"):
        preview_data(plan(tmp_path, "a.jsonl.gz", "pretrain", text_field="body"))


def test_check_counts_a_shards_tokens(tmp_path):
    write_llmc(path := tmp_path / "a.bin", (20240520, 1), "<u2")
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(BadInput, match="holds 699 tokens"):
        preview_data(plan(tmp_path, path, "pretrain"))


def test_check_tries_the_chat_template(tmp_path):
    (tmp_path / "t.jinja").write_text(CHATML)
    path = write_rows(tmp_path / "a.jsonl", ROWS)
    with pytest.raises(BadInput, match=r"a\.jsonl:1: the chat template drops the `tool_calls`"):
        preview_data(plan(tmp_path, path, chat_template="t.jinja"))
    notes = preview_data(plan(tmp_path, path, chat_template="t.jinja", allow_dropped=True))["s"]
    assert notes[0] == "warning: the chat template drops the `tool_calls`"


def test_a_row_is_shown_with_its_loss_mask(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [ROWS[0], {"messages": CHAT[1:3]}])
    assert show_row(plan(tmp_path, path), "s:2")[0].split("\n") == [
        f"data: {path}:2: 26 tokens, 5 in the loss",
        r"        | user:\n",
        r"        | Hi\n",
        r"        | assistant:\n",
        r"   loss | Yes?<|end|>",
        r"        | \n",
    ]
    with pytest.raises(BadInput, match="has no row 3"):
        show_row(plan(tmp_path, path), "s:3")


@pytest.mark.parametrize("name", ["datasets/chats", "datasets/a/b/../c", "datasets/a/b/data/*.parquet"])
def test_a_malformed_data_set_is_refused(tmp_path, name):
    with pytest.raises(BadInput, match="expected hf://datasets/ORG/NAME"):
        plan(tmp_path, f"hf://{name}")


class Hub(http.server.BaseHTTPRequestHandler):
    """The requests of `snapshot_download`, for the data set org/chats."""

    def do_GET(self):
        path, status = unquote(urlsplit(self.path).path), 200
        self.server.asked.append(path)
        if path.startswith("/api/datasets/org/chats/tree/"):
            body = [{"type": "file", "path": name, "size": len(FILES[name]), "oid": "0"} for name in FILES]
        elif re.fullmatch("/api/datasets/org/chats(/revision/(main|v1))?", path):
            body = {"id": "org/chats", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
        elif (body := FILES.get(path.removeprefix(f"/datasets/org/chats/resolve/{COMMIT}/"))) is None:
            status, body = 404, {"error": "Repository not found"}
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "X-Repo-Commit": COMMIT,
            "ETag": hashlib.sha1(body).hexdigest(),
        }
        for name, value in (headers | ({"X-Error-Code": "RepoNotFound"} if status == 404 else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def campaign(folder, hub, *arguments):
    env = {key: value for key, value in os.environ.items() if not re.match("(?i)hf_|.*_proxy", key)}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(folder / ".hub")}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    command = [Path(sys.executable).with_name("campaign"), *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=400)


def test_a_data_set_is_fetched_before_its_stage_is_queued(tmp_path, hub):
    plan(tmp_path, "hf://datasets/org/missing")
    refused = campaign(tmp_path, hub, "run", "c.yaml")
    assert refused.returncode
    assert "cannot fetch hf://datasets/org/missing" in refused.stderr

    source = "hf://datasets/org/chats@v1/data"
    plan(tmp_path, source)
    hub.asked.clear()
    assert "not fetched yet: data" in campaign(tmp_path, hub, "check", "c.yaml").stdout
    assert not hub.asked

    command = 'ls "$CAMPAIGN_INPUT_DATA" > "$CAMPAIGN_OUTPUT_NAMES"'
    stage = {"command": command, "inputs": {"data": source}, "outputs": {"names": "file"}}
    (tmp_path / "c.yaml").write_text(json.dumps({"name": "c", "stages": {"s": stage}}))
    ran = campaign(tmp_path, hub, "run", "c.yaml")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    made = tmp_path / "runs/c/artifacts/s"
    assert (made / "names").read_text().split() == sorted(name[5:] for name in FILES if "data/" in name)
    assert f"{source} ({COMMIT})" in (made / "names.manifest.json").read_text()
    assert not any("big" in path for path in hub.asked)
