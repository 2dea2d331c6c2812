"""A job file's command, run by real shells."""

import shutil
import subprocess

import pytest

from meshpeer.protocol.scripts import format_command, parse_command
from meshpeer.sdk.options import submission


@pytest.fixture
def command_in(tmp_path):
    def read(text):
        (path := tmp_path / "job.yaml").write_text(text)
        return submission(None, {"file": path})["command"]

    return read


@pytest.fixture(params=["with bash", "without bash"])
def run(request, tmp_path):
    """Runs a command on a PATH that has only the shells of such an image."""
    (programs := tmp_path / "bin").mkdir()
    for name in ["sh", "printf"] + ["bash"] * (request.param == "with bash"):
        (programs / name).symlink_to(shutil.which(name))

    def ran(command):
        done = subprocess.run(command, env={"PATH": str(programs)}, capture_output=True, text=True)
        return done.returncode, done.stdout

    return ran


def test_a_script_stops_at_its_first_failing_command(command_in, run):
    command = command_in("command: |\n  echo one\n  (exit 3)\n  echo done\n")
    assert run(command) == (3, "one\n")


def test_the_script_replaces_the_shell_that_chose_it_and_has_no_arguments(run):
    assert run(parse_command("echo $#")) == (0, "0\n")
    with subprocess.Popen(parse_command("echo $$"), stdout=subprocess.PIPE) as process:
        assert int(process.stdout.read()) == process.pid


def test_bash_runs_the_script_and_a_failure_inside_a_pipeline_counts(command_in, tmp_path):
    (tmp_path / "env.sh").write_text("export RATES=(0.1 0.2)")
    command = command_in("command: |\n  source env.sh\n  echo ${RATES[1]}\n  (exit 3) | cat\n  echo done\n")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout) == (3, b"0.2\n")


@pytest.mark.parametrize(
    "text",
    [
        "command: |\n  printf [%s] \\\n    --lr 'a\\ b'\n",
        "command: |\n  printf [%s] \\  \n    --lr 'a\\ b'\n",
        "command: >\n  printf [%s] \\\n  --lr 'a\\ b'\n",
        "command: >- # é \\\n  printf [%s] \\\n    --lr \\\n  'a\\ b'\n",
        "command: printf [%s] \\\n  --lr 'a\\ b'\n",
        "command:\n  printf [%s]\\\n  --lr 'a\\ b'\r\ngpu: any\n",
        "{env: {É: a\\b}, command: 'printf [%s] \\\n  --lr ''a\\ b'''}\n",
        "command: \"printf [%s] \\\n  --lr 'a\\\\ b'\"\n",
        "command: exec printf [%s] --lr 'a\\ b'\n",
    ],
)
def test_every_way_of_continuing_a_line_gives_the_same_arguments(command_in, run, text):
    assert run(command_in(text)) == (0, "[--lr][a\\ b]")


def test_a_plain_line_needs_no_shell_and_a_list_stays_as_typed(command_in):
    assert command_in("command: train my\\ file\n  --lr 1\n") == ["train", "my file", "--lr", "1"]
    assert command_in("command: [sh, -c, 'false; true']") == ["sh", "-c", "false; true"]


def test_a_script_is_shown_as_it_was_typed():
    assert format_command(parse_command("cd 'my code'\ntrain >log\n")) == "cd 'my code'\\ntrain >log"
    assert format_command(["sh", "-c", "a && b"]) == "sh -c 'a && b'"
