"""Project folders as the release left them, stored with placeholders for what belongs to one machine."""

import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

RECORDED = Path(__file__).with_name("recorded")
ARCHIVE = RECORDED / "projects.tar.xz"
RUN = Path("runs", "demo")

# How the release starts the process that stands for a local job.
KEEPER = "import sys; sys.path.append(sys.argv[2]); from campaign_providers.local.keeper import main; main()"

_NEEDS_NO_QUOTES = re.compile(r"[\w./+@-]+")


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def placeholders(folder, python=sys.executable):
    """What each one stands for in the project at `folder`. One that holds another comes before it."""
    identity = json.loads((folder / RUN / "campaign/record.json").read_text())["id"]
    return {
        "<PATH>": ":".join(filter(_NEEDS_NO_QUOTES.fullmatch, os.environ["PATH"].split(":"))),
        "<PYTHON>": str(python),
        "<PROJECT>": str(folder),
        # The end of each job's name, as the release works it out.
        "<TAG>": hashlib.sha256(identity.encode() + os.fsencode(folder / RUN)).hexdigest()[:8],
        '"<HOST>"': json.dumps(socket.gethostname()),
        "<BOOT>": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        "<NAMESPACE>": os.readlink("/proc/self/ns/pid"),
    }


def fill(text, values):
    for placeholder, value in values.items():
        text = text.replace(placeholder, value)
    return text


def blank(text, values):
    for placeholder, value in values.items():
        text = text.replace(value, placeholder)
    return text


def rewrite(folder, change):
    """Pass every text file and the target of every link through `change`. Files keep their times."""
    for path in sorted(folder.rglob("*")):
        if path.is_symlink():
            target = change(os.readlink(path))
            path.unlink()
            path.symlink_to(target)
        elif path.is_file() and b"\0" not in (data := path.read_bytes()):
            before = path.stat()
            if (text := change(data.decode())) != data.decode():
                path.write_text(text)
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def unpack(name, folder, python=sys.executable):
    """Put the stored project `name` into `folder`, and return its placeholders' values."""
    with tarfile.open(ARCHIVE) as archive:
        members = [member for member in archive if member.name.startswith(f"{name}/")]
        for member in members:
            member.name = member.name.removeprefix(f"{name}/")
            member.uid, member.gid = os.getuid(), os.getgid()
        archive.extraction_filter = lambda member, _: member
        archive.extractall(folder, members)
    values = placeholders(folder, python)
    rewrite(folder, lambda text: fill(text, values))
    return values


def queue_local_jobs(run, python=sys.executable):
    """Give each queued local job a live keeper again. Each starts its job when its input is closed."""
    keepers = []
    for path in sorted(run.glob("local/*/job.json")):
        job = json.loads(path.read_text())
        if job["state"] == "queued":
            command = [python, "-P", "-c", KEEPER, path.parent, path.parent]
            keeper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            started = Path(f"/proc/{keeper.pid}/stat").read_text().rpartition(")")[2].split()[19]
            job["keeper"] |= {"pid": keeper.pid, "started": started}
            path.write_text(json.dumps(job))
            keepers.append(keeper)
    return keepers
