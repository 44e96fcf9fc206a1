"""A trainer's failure behind a wrapper that exits with 0, and failures that are not the trainer's."""

import os
import subprocess

import pytest

from campaign.node.hidden_failures import ProgramRuns
from campaign.supervisor.shell_command import ShellCommand

SCRIPTS = {
    "killed": "os.kill(os.getpid(), signal.SIGKILL)",
    "raises": "raise ValueError",
    "exits": "sys.exit(int(sys.argv[1]))",
    "well": "time.sleep(0.3)",
    # The shim dates a program's start when it reads of it, so this waits until the pipe is empty.
    "longest": """
import fcntl, termios
pipe = int(os.environ['CAMPAIGN_EXIT_PIPE'].partition(':')[0])
while any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4))): time.sleep(0.01)
launched = os.path.getmtime(os.path.join(os.path.dirname(os.environ['CAMPAIGN_STOP_FILE']), 'launch.json'))
time.sleep(0.3 + time.time() - launched)
""",
    "endless": "open('up', 'w').close(); time.sleep(600)",
    "chatty": "while True: print('x' * 99)",
    "catches": "try: sys.exit(2)\nexcept SystemExit: pass",
    "sudden": "os._exit(0)",
    "native": "import ctypes; ctypes.CDLL(None)._exit(0)",
    "again": "sys.argv[1:] or os.execv(sys.executable, [sys.executable, 'again.py', 'now'])",
    "flaky": "os.path.exists('tried') or (open('tried', 'w').close(), os.kill(os.getpid(), signal.SIGKILL))",
    "parent": """
import multiprocessing
if __name__ == '__main__':
    os.system('python killed.py; python raises.py')
    for method in ('fork', 'spawn'):
        worker = multiprocessing.get_context(method).Process(target=time.sleep, args=[600])
        worker.start(); worker.kill(); worker.join()
""",
}
A_THEN_B = {0: "start 2 1 0 a.py", 990: "end 2 0", 991: "start 3 1 0 b.py"}
NATIVE_CRASH = "sh -c 'kill -SEGV $$'"


def in_a_script(rig, text):
    (rig.folder / "run.sh").write_text(f"{text}\n")
    return "bash run.sh"


def hidden(rig, command):
    outcome = rig.run(command)
    assert outcome.exit_code == 0, rig.output
    return outcome.hidden_failure and (outcome.hidden_failure.program, outcome.hidden_failure.status)


def test_a_failure_behind_a_wrapper_is_found(rig):
    rig.write(**SCRIPTS)
    expected = {
        "python killed.py 2>&1 | tee out": ("killed.py", -9),
        "python killed.py; true": ("killed.py", -9),
        "python killed.py || true": ("killed.py", -9),
        "python -m killed | cat\necho done": ("killed", -9),
        "python killed.py; python well.py": ("killed.py", -9),
        "python killed.py & wait": ("killed.py", None),
        "(python killed.py | cat) > out": ("killed.py", None),
        "if true; then python killed.py | cat; fi": ("killed.py", -9),
        "python raises.py | tee out": ("raises.py", 1),
        "python exits.py 75 | tee out # as asked": ("exits.py", 75),
        f"{NATIVE_CRASH} | cat": ("", -11),
        f"{NATIVE_CRASH}; echo done": ("", -11),
        "sh -c 'exit 3' | tee out": ("", 3),
    }
    assert {command: hidden(rig, command) for command in expected} == expected
    assert hidden(rig, in_a_script(rig, "python killed.py | tee out")) == ("killed.py", None)
    assert hidden(rig, in_a_script(rig, "python exits.py 3; true")) == ("exits.py", 3)


def test_what_is_not_the_trainers_failure_does_not_count(rig):
    rig.write(**SCRIPTS)
    helper = (
        "rm -f up; python endless.py & until [ -e up ]; do sleep 0.01; done; python well.py; kill -9 $!; wait"
    )
    anywhere = [
        "yes | head -1; grep -q x /dev/null || true",
        "grep x /dev/null | tee out",
        "python chatty.py | head -1",
        "python -c 'import absent' || true; python longest.py",
        "until python flaky.py; do :; done; rm tried",
        "python parent.py | cat",
        "python catches.py | cat; python sudden.py | cat; python again.py | cat",
        helper,
    ]
    for command in [*anywhere, "python native.py | tee out"]:
        assert hidden(rig, command) is None, command
    for command in anywhere:
        assert hidden(rig, in_a_script(rig, command)) is None, command


def test_a_rank_killed_behind_tee_ends_the_attempt_and_is_named(rig):
    rig.write(train="os.environ['RANK'] == '1' and os.kill(os.getpid(), signal.SIGKILL); time.sleep(600)")
    outcome = rig.run("python train.py | tee out", nodes=2)
    assert (outcome.exit_code, outcome.diagnosis.blame) == (1, ("n2",))
    assert str(outcome.hidden_failure) == "train.py of rank 1 on n2 died from SIGKILL"


def test_it_is_found_without_an_agent(rig):
    rig.write(**SCRIPTS)
    rig.start_agents().dismiss("n1")
    assert hidden(rig, "python killed.py | cat") == ("killed.py", -9)


@pytest.mark.parametrize(
    "text",
    [
        "false | true; echo $? ${PIPESTATUS[@]}",
        "echo a b; echo $_ $LINENO\necho $LINENO | (exit 4)",
        "set -euo pipefail; false | true; echo unreachable",
        "set -x; true | false",
        "[[ ab =~ (b) ]]; false; echo ${BASH_REMATCH[1]}",
        "cat <<END | cat\nno end",
        "echo a | cat \\",
        "echo a | cat # it's a comment",
        "trap 'echo bye $?' EXIT; true | (exit 3)",
        "f() { false; }; f || echo $?; for x in 1 2; do echo $x | cat; done",
        "cd .; sh -c 'kill -KILL $$'",
    ],
)
def test_the_command_means_what_it_did(text):
    env = {**os.environ, "CAMPAIGN_EXIT_PIPE": "200:0"}
    argv = ["bash", "-c", text]
    plain, watched = (
        subprocess.run(each, capture_output=True, env=env) for each in (argv, ShellCommand(argv).argv)
    )
    assert (watched.returncode, watched.stdout) == (plain.returncode, plain.stdout)
    assert b"campaign" not in watched.stderr


@pytest.mark.parametrize(
    "argv",
    [("bash", "-c", "python a.py --sep ';'"), ("bash", "-c", "cd x && torchrun a.py"), ("python3", "a.py")],
)
def test_a_command_that_can_hide_nothing_is_left_as_it_is(argv):
    assert (ShellCommand(argv).argv, ShellCommand(argv).wrapper()) == (list(argv), None)


@pytest.mark.parametrize(
    ("text", "lines", "found"),
    [
        ("python a.py; python b.py | tee x", {**A_THEN_B, 999: "shell 137 0"}, "b.py"),
        ("python a.py; python b.py || true", {**A_THEN_B, 999: "end 3 1"}, None),
        ("python a.py; python b.py; true", {**A_THEN_B, 999: "end 3 1"}, "b.py"),
        ("python check.py; ./train", {0: "start 2 1 0 check.py", 1: "end 2 1", 2: "shell 1"}, None),
        ("./warm-up || true; ./train", {5: "shell 139"}, None),
        ("./train || true", {999: "shell 139"}, ""),
    ],
)
def test_which_program_was_the_trainer(text, lines, found):
    runs = ProgramRuns(ShellCommand(["bash", "-c", text]).wrapper(), started=0)
    for when, line in lines.items():
        runs.take(line, when)
    failure = runs.failure(shell=1, alive=set(), now=1000)
    assert (failure and failure["program"]) == found
