"""A stage whose jobs may be shortened."""

SITE = {"name": "slurm", "defaults": {"min_walltime": "2h"}}


def least(project):
    script = project.json("check", "demo.yaml")["stages"]["a"]["script"]
    return [line for line in script.splitlines() if "--time-min" in line]


def test_a_sites_default_holds_for_the_stages_that_are_longer(project):
    project.write({"a": {"command": "true", "walltime": "12h"}}, site=SITE)
    assert least(project) == ["#SBATCH --time-min=02:00:00"]
    project.write({"a": {"command": "true", "walltime": "1h"}}, site=SITE)
    assert least(project) == []


def test_it_is_raised_to_the_shortest_job_that_the_queue_takes(project):
    site = {**SITE, "queues": {"long": {"min_walltime": "3h"}}}
    project.write({"a": {"command": "true", "walltime": "12h"}}, site=site)
    assert least(project) == ["#SBATCH --time-min=03:00:00"]


def test_a_stages_own_must_fit_its_walltime_and_should_fit_its_grace(project):
    project.write({"a": {"command": "true", "walltime": "1h", "min_walltime": "2h"}}, site="slurm")
    assert "min_walltime: must not be longer" in project.cli("check", "demo.yaml", code=2).stderr
    project.write({"a": {"command": "true", "min_walltime": "10m", "grace": "10m"}}, site="slurm")
    checked = project.cli("check", "demo.yaml")
    assert "does not fit its min_walltime" in checked.stdout + checked.stderr
