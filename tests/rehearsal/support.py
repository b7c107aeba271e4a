"""Runs the engine on a program, without the command and its confinement."""

import atexit
import functools
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from trainguard.rehearsal import plugins
from trainguard.rehearsal.job import GpuModel, Job, supervisor_command
from trainguard.rehearsal.result import Result, read_message

H100 = GpuModel(stated=True)
# Imported once for all programs that use them on the CPU.
HUGGING_FACE = (
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "transformers.models.bert.modeling_bert",
)
# Another interpreter to run the programs in, such as one with a CUDA build of torch.
INTERPRETER = os.environ.get("REHEARSAL_PYTHON", sys.executable)
_folder = tempfile.TemporaryDirectory()


def _environment():
    return {**os.environ, "TRAINGUARD": "off", "TMPDIR": _folder.name}


@functools.cache
def _server(imports):
    command = [INTERPRETER, str(Path(__file__).with_name("server.py")), *imports]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(command, text=True, env=_environment(), **pipes)
    atexit.register(server.communicate)
    return server


def rehearse(text, /, files=None, imports=(), **fields):
    """Rehearse the text of a program. With `imports=None` it starts as the command starts it."""
    folder = Path(tempfile.mkdtemp(dir=_folder.name))
    for name, content in {"train.py": text, **(files or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(content))
    pairs, packages = plugins.stand_ins()
    defaults = {"interpreter": INTERPRETER, "program": "train.py", "ranks_per_node": 2}
    defaults |= {"stand_ins": pairs, "packages": packages, "timeout_seconds": 550}
    job = Job(directory=str(folder), **defaults | fields)
    if imports is None:
        (folder / "job.json").write_text(job.to_json())
        command = supervisor_command(job, str(folder / "job.json"))
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=_environment())
        return read_message(done.stdout.splitlines()[-1])
    server = _server(imports)
    print(job.to_json(), file=server.stdin, flush=True)
    while not isinstance(message := read_message(server.stdout.readline()), Result):
        pass
    return message


def errors(result):
    return [fault.kind for fault in result.faults if fault.certain]


def outcome(result):
    return "failed" if errors(result) else "incomplete" if result.incomplete else "passed"


def describe(result):
    lines = [f"{outcome(result)} after {result.steps} steps, with the phases {result.phases}"]
    lines += [f"{fault.kind} at {fault.place}: {fault.message}" for fault in result.faults]
    if result.incomplete:
        lines.append(f"at {result.incomplete.place}: {result.incomplete.reason}")
    return "\n".join([*lines, result.output])


def marked_line(program):
    """Return the number of the line that ends with `# here`."""
    lines = textwrap.dedent(program).splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith("# here"))


def require_pass(result):
    assert (outcome(result), result.faults) == ("passed", ()), describe(result)


def require_fault(result, kind, line):
    assert errors(result) == [kind], describe(result)
    fault = next(fault for fault in result.faults if fault.certain)
    assert (Path(fault.place.file).name, fault.place.line) == ("train.py", line), describe(result)
    return fault
