"""`pack: true`: the code and the Python environment run from each node's own disk."""

import json
import venv
from pathlib import Path

import pytest

from tests.support.cluster import slurm_cluster

WHEREABOUTS = """
import json, os, sys
import library, neighbour

seen = {"prefix": sys.prefix, "library": library.__file__, "neighbour": neighbour.__file__}
with open(f"{os.environ['TRACE']}.{os.environ['CAMPAIGN_STAGE']}.{os.environ['CAMPAIGN_HOST']}", "w") as file:
    json.dump(seen, file)
if os.environ["CAMPAIGN_HOST"] == "sl2":
    os.abort()
"""


@pytest.fixture
def stage(project):
    venv.create(project.root / "env", symlinks=True)
    (next(project.root.glob("env/lib/*/site-packages")) / "library.py").touch()
    (project.folder / "neighbour.py").touch()
    (project.folder / "whereabouts.py").write_text(WHEREABOUTS)
    return {"command": f"{project.root}/env/bin/python whereabouts.py", "pack": True}


def places(project, stage, host="node1"):
    return [Path(path) for path in json.loads((project.root / f"trace.{stage}.{host}").read_text()).values()]


@pytest.mark.parametrize("restart", ["cold", "warm"])
def test_imports_come_from_the_copy_which_is_packed_once_and_removed(project, stage, restart):
    disk = project.root / "disk"
    stages = {"one": stage, "two": stage | {"after": "one"}}
    project.write(stages, site={"name": "local", "node_local": str(disk)}, defaults={"restart": restart})
    project.run()
    assert all(path.is_relative_to(disk) for name in stages for path in places(project, name))
    assert project.notes().count(f"Packing {project.root / 'env'}") == 1
    assert "cold" not in project.notes().replace(str(project.root), "")
    project.wait(lambda: not list(disk.iterdir()), "the copy to be removed")


@pytest.mark.slow
def test_a_damaged_pack_is_made_again(project, stage):
    disk = project.root / "disk"
    project.write({"one": stage}, site={"name": "local", "node_local": str(disk)})
    project.run()
    archive = next(project.dir.glob("packs/environment-*/pack.tar"))
    archive.write_bytes(archive.read_bytes().replace(b"library.py", b"librarz.py"))
    project.run("--rerun", "one")
    assert all(path.is_relative_to(disk) for path in places(project, "one"))
    assert project.notes().count(f"Packing {project.root / 'env'}") == 2


def test_without_a_usable_disk_it_runs_from_the_shared_one_and_says_so(project, stage):
    project.write({"one": stage}, site={"name": "local", "node_local": str(project.folder / "toy.py/disk")})
    project.run()
    assert places(project, "one")[0] == project.root / "env"
    assert "The shared disk's copy is used, because unpacking into" in project.notes()


@pytest.mark.slurm
def test_on_slurm_each_node_has_its_own_copy_and_so_has_the_spare(project, stage):
    disk = project.root / "disk"
    with slurm_cluster(3) as slurm:
        project.use(slurm.env)
        site = {"name": "slurm", "node_local": str(disk)}
        project.write({"one": stage | {"nodes": 2, "spares": 1}}, site=site)
        assert project.run()["stages"]["one"]["attempts"][-1]["hosts"] == ["sl1", "sl3"]
        project.until_settled()
        project.close()
    project.close = lambda: None
    for host in ("sl1", "sl3"):
        assert all(path.relative_to(disk).parts[0].endswith(host) for path in places(project, "one", host))
    assert list(disk.iterdir()) == []


@pytest.mark.parametrize("has_copy", [True, False])
def test_a_shim_and_the_hook_start_from_the_nodes_copy(project, has_copy):
    disk = project.root / "a disk" if has_copy else project.folder / "toy.py/disk"
    command = 'tr "\\0" "\\n" </proc/$PPID/cmdline | grep start.py; echo "$PYTHONPATH"'
    stage = {"command": f'({command}) >"$TRACE.shim"', "pack": True, "env": {"PATH": "/usr/bin:/bin"}}
    project.write({"one": stage}, site={"name": "local", "node_local": str(disk)})
    project.run()
    paths = (project.root / "trace.shim").read_text().splitlines()
    assert [path.startswith(str(disk)) for path in paths] == [has_copy, has_copy]
