"""The administrator's wrapper, in front of an sbatch that only records what it gets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

WRAPPER = Path(__file__).parents[2] / "examples/sbatch_wrapper/sbatch"
TRAINGUARD = str(Path(sys.executable).with_name("trainguard"))
HEADER = "#!/bin/bash\n#SBATCH --gres=gpu:2\n"
FAULTY = HEADER + "torchrun --nproc_per_node 4 train.py\n"


@pytest.fixture
def submit(write):
    def program(name, text):
        Path(write(name, text)).chmod(0o755)
        return os.path.abspath(name)

    def submit(*arguments, checker=None, stdin="", seconds=120, **variables):
        real = program("real", '#!/bin/bash\nprintf "[%s]" "$@"; cat; exit ${REAL_STATUS:-0}\n')
        checker = program("checker", checker) if checker else TRAINGUARD
        text = WRAPPER.read_text().replace("/usr/bin/sbatch", real)
        text = text.replace("/opt/trainguard/bin/trainguard", checker)
        wrapper = program("sbatch", text.replace("time_limit=20", f"time_limit={seconds}"))
        env = {**os.environ, **variables}
        return subprocess.run(
            [wrapper, *arguments], input=stdin, env=env, capture_output=True, text=True
        )

    return submit


def test_a_faulty_job_is_refused_unless_the_user_insists(submit, write):
    done = submit(write("job.sh", FAULTY))
    assert (done.returncode, done.stdout) == (1, "")
    assert "error[ranks-exceed-gpus]" in done.stderr
    assert "SBATCH_UNCHECKED=1" in done.stderr
    assert submit("job.sh", SBATCH_UNCHECKED="1").stdout == "[job.sh]"


def test_options_count_and_reach_sbatch_unchanged(submit, write):
    done = submit("--gres=gpu:4", "--comment", "a  b", write("job.sh", FAULTY), "", REAL_STATUS="7")
    expected = "[--gres=gpu:4][--comment][a  b][job.sh][]"
    assert (done.returncode, done.stdout, done.stderr) == (7, expected, "")


def test_a_warning_is_shown_and_the_job_is_submitted(submit, write):
    done = submit(write("job.sh", HEADER + "torchrun train.py --nproc_per_node 2\n"))
    assert (done.returncode, done.stdout) == (0, "[job.sh]")
    assert "warning[" in done.stderr


@pytest.mark.parametrize(
    "arguments", [["other.sh"], ["broken.sh"], ["absent.sh"], ["--wrap", "ls"], ["--help"]]
)
def test_other_jobs_pass_in_silence(arguments, submit, write):
    write("other.sh", HEADER + "srun gmx mdrun\n")
    write("broken.sh", HEADER + "if (\n")
    done = submit(*arguments)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "".join(f"[{each}]" for each in arguments)


def test_a_piped_script_reaches_sbatch(submit):
    assert submit("--parsable", stdin=FAULTY).stdout == f"[--parsable]{FAULTY}"


@pytest.mark.parametrize(
    "checker",
    [
        "#!/absent/python\n",
        "#!/bin/sh\necho Traceback >&2; exit 1\n",
        "#!/bin/sh\necho 'error[x]: half a report'; exit 2\n",
        "#!/bin/sh\nexec sleep 600\n",
    ],
)
def test_the_checkers_own_failure_blocks_nothing(checker, submit, write):
    done = submit(write("job.sh", FAULTY), checker=checker, seconds=0.5)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[job.sh]", "")
