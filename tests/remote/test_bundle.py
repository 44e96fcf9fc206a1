"""The file and its source, on their way to a site."""

import base64
import os
import zlib

import pytest

from campaign.base.errors import BadInput
from campaign.remote import bundle, handler, idempotency
from campaign.spec.load import load_plan
from tests.remote.asking import ask
from tests.support.campaigns import toy


@pytest.fixture(autouse=True)
def idle(monkeypatch):
    monkeypatch.setattr(handler, "_reconcile", lambda state: (handler.describe(state, {}), [], None))


def pack(project):
    file = project.folder / "demo.yaml"
    return bundle.pack(load_plan(file), file)


def send(project, key, files=None, **fields):
    files = files or pack(project)[0]
    return ask(
        "run", key, file="demo.yaml", name="demo", files=files, workdir=project.root / "work", **fields
    )


def entry(content):
    return {"data": base64.b64encode(zlib.compress(content)).decode()}


def test_code_and_small_inputs_travel_and_credentials_do_not(project):
    for name, size in {
        "small.txt": 9,
        "large.txt": 2 << 20,
        "bin/go.sh": 9,
        ".globus_compute/storage.db": 9,
    }.items():
        (project.folder / name).parent.mkdir(exist_ok=True)
        (project.folder / name).write_bytes(bytes(size))
    (project.folder / "bin/go.sh").chmod(0o755)
    project.write({"train": toy(inputs={"a": "small.txt", "b": "large.txt"})})
    files, [private, warning] = pack(project)
    assert ".globus_compute may hold credentials" in private
    assert sorted(files) == ["bin/go.sh", "demo.yaml", "small.txt", "toy.py"]
    assert "large.txt is too large" in warning
    assert "large.txt does not exist" in send(project, "a")["error"]
    (project.root / "work/demo/large.txt").write_text("put here by other means")
    assert send(project, "a")["ok"]
    assert os.access(project.root / "work/demo/bin/go.sh", os.X_OK)


def test_too_much_source_is_refused_before_it_is_sent(project):
    (project.folder / "blob.bin").write_bytes(os.urandom(7_500_000))
    project.write({"train": toy()}, source=["toy.py", "blob.bin"])
    with pytest.raises(BadInput, match=r"holds 10 MB .*blob\.bin.*--on-site"):
        pack(project)


def test_a_change_needs_update_and_an_old_request_cannot_undo_it(project, monkeypatch):
    project.write({"train": toy()})
    (project.folder / "extra.py").write_text("")
    old, _ = pack(project)
    with monkeypatch.context() as patch:
        patch.setattr(
            idempotency.IdempotencyKey, "finish", lambda *_: None
        )  # as if it were killed at the very end
        assert send(project, "old", update=True)["ok"]
    (project.folder / "extra.py").unlink()
    assert "extra.py is gone" in send(project, "a")["error"]
    assert send(project, "b", update=True)["ok"]
    assert "new key" in send(project, "old", old, update=True)["error"]
    assert not (project.root / "work/demo/extra.py").exists()


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *((name, entry(b"x")) for name in ("../x", "a/../../x", "/x", "a//x", "", "a\0", "toy.py/x")),
        *((name, entry(b"x")) for name in ("link/x", "runs/demo/orders/x", ".git/config")),
        ("x", {"data": "not base64"}),
        ("x", {"data": entry(os.urandom(300))["data"][:200]}),
        ("x", entry(bytes(2 << 20))),
    ],
)
def test_nothing_is_unpacked_unless_all_can_be(project, monkeypatch, name, file):
    monkeypatch.setattr(bundle, "LARGEST_UNPACKED", 1 << 20)
    project.write({"train": toy()})
    outside, folder = project.root / "outside", project.root / "work/demo"
    outside.mkdir()
    folder.mkdir(parents=True)
    (folder / "link").symlink_to(outside)
    reply = send(project, "k", pack(project)[0] | {name: file})
    assert (reply["code"], "unpack" in reply["error"]) == (2, True)
    assert sorted(path.name for path in (project.root / "work").rglob("*")) == ["demo", "link"]
    assert not list(outside.iterdir())


def test_a_link_in_a_files_place_is_replaced_not_followed(project):
    project.write({"train": toy()})
    (precious := project.root / "precious").write_text("mine")
    (project.root / "work/demo").mkdir(parents=True)
    (project.root / "work/demo/toy.py").symlink_to(precious)
    assert send(project, "k")["ok"]
    assert precious.read_text() == "mine"
