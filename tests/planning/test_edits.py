"""Edits become diffs that real tools apply, and that bash and the parsers then agree with."""

import json
import os
import subprocess

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.planning import jobs
from tests.support.checking import write_files
from trainguard.api import Edit, NotKnown, Origin, reread
from trainguard.checking.api import read_launches
from trainguard.checking.options import reader_for
from trainguard.checking.time_limit import TimeLimit
from trainguard.engine.config import UserConfig
from trainguard.frameworks.config_files import editing
from trainguard.planning.patch import patch_for, script_of
from trainguard.util.redaction import Secrets

RUN = "torchrun --nproc_per_node 8 train.py"
SIZE = Edit("program", "--size", 4)


def patched(folder, script, *edits, files=None, name="job.sh", tool=("patch", "-p0")):
    """Apply the diff of the edits, and return the script's new text and the patch."""
    write_files(folder, {name: script, **(files or {})})
    launch = read_launches(name)[0]
    reader = reader_for(UserConfig(), TimeLimit(), None, None, None, None, None)
    patch = patch_for(launch, edits, script_of(launch, reader, [name], []), Secrets())
    assert (folder / name).read_bytes() == script.encode()
    if patch.diff:
        jobs.apply(patch.diff, tool)
    return (folder / name).read_bytes().decode(), patch


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f"{RUN} --size 2  # why\n", f"{RUN} --size 4  # why\n"),
        (f"{RUN} --size='2'", f"{RUN} --size='4'"),
        (f'N="2" # why\n{RUN} --size $N\n', f'N="4" # why\n{RUN} --size $N\n'),
        (f'N=${{N:-2}}\n{RUN} --size="$N"\n', f'N=${{N:-4}}\n{RUN} --size="$N"\n'),
        (f"A=2\nexport N=$A\n{RUN} --size ${{N}}\n", f"A=4\nexport N=$A\n{RUN} --size ${{N}}\n"),
        (f"N=1\nN=2\n{RUN} --size $N\nN=3\n", f"N=1\nN=4\n{RUN} --size $N\nN=3\n"),
        (f"N=$(echo 2)\n{RUN} --size $N\n", f"N=$(echo 2)\n{RUN} --size 4\n"),
        (f'export C="{RUN} --size 2"\n$C\n', f'export C="{RUN} --size 4"\n$C\n'),
        (f"{RUN} --size $((1 + 1))\n", f"{RUN} --size 4\n"),
        (f"{RUN} --size \\\n  2\n", f"{RUN} --size \\\n  4\n"),
        (f"\ufeffN=2\r\nM=2\r\n{RUN} --size $M\r\n", f"\ufeffN=2\r\nM=4\r\n{RUN} --size $M\r\n"),
        # A variable that also decides something else stays as it is.
        (f"N=2\n{RUN} --size $N --out x$N\n", f"N=2\n{RUN} --size 4 --out x$N\n"),
        (f"N=2\n{RUN} --size $N\n{RUN} -n $N\n", f"N=2\n{RUN} --size 4\n{RUN} -n $N\n"),
        (f"{RUN} \\\n\t--a 1\n", f"{RUN} \\\n\t--size 4 \\\n\t--a 1\n"),
        (
            f'A=(\n  "--a" 1\n)\n{RUN} "${{A[@]}}"\n',
            f'A=(\n  --size 4\n  "--a" 1\n)\n{RUN} "${{A[@]}}"\n',
        ),
        (f"{RUN}\n", f"{RUN} --size 4\n"),
    ],
)
def test_the_smallest_change_is_made(folder, before, after):
    assert patched(folder, before, SIZE)[0] == after


def test_a_flag_that_a_loop_shares_is_left_to_the_user(folder):
    script = f"for n in 1 2; do\n  {RUN} --size $n\ndone\n"
    text, patch = patched(folder, script, SIZE)
    assert text == script and patch.by_hand == [SIZE]


def test_the_launchers_flag_and_the_programs_are_told_apart(folder):
    flag = "--gradient_accumulation_steps"
    script = f"accelerate launch {flag} 1 train.py {flag} 1\n"
    text, _ = patched(folder, script, Edit("launcher", flag, 2), Edit("program", flag, 3))
    assert text == f"accelerate launch {flag} 2 train.py {flag} 3\n"


def test_a_new_variable_is_exported_below_the_schedulers_directives(folder):
    text, _ = patched(folder, f"{jobs.torchrun(2)} train.py\n", Edit("variable", "NEW", 1))
    assert text.startswith(f"{jobs.slurm(2)}export NEW=1\n")


def test_a_config_in_a_here_document_changes_with_its_variable(folder):
    script = (
        'N=2\ncat > z.json <<EOF\n{\n  "train_micro_batch_size_per_gpu": ${N},\n'
        '  "zero_optimization": {"stage": 1}\n}\nEOF\n'
        f"{RUN} --size $N --deepspeed_config z.json\n"
    )
    keys = {"train_micro_batch_size_per_gpu": 4, "zero_optimization.stage": 2}
    edits = [Edit("key", key, value, Origin("job.sh", 3)) for key, value in keys.items()]
    text, _ = patched(folder, script, SIZE, *edits)
    assert text == script.replace("N=2", "N=4").replace('"stage": 1', '"stage": 2')


def test_a_command_in_a_job_spec_is_changed(folder):
    spec = f"resources:\n  accelerators: H100:8\nrun: |\n  {RUN} \\\n    --a 1\n"
    text, _ = patched(folder, spec, SIZE, name="sky.yaml")
    assert text == spec.replace("    --a", "    --size 4 \\\n    --a")


def test_git_applies_the_diff_of_a_file_in_a_folder(folder):
    script = f"true\n{RUN} --size 2\ntrue"
    text, _ = patched(folder, script, SIZE, name="my jobs/a.sh", tool=("git", "apply"))
    assert text == script.replace("2", "4")


@pytest.mark.parametrize("line", ["export HF_TOKEN=open-sesame", "login 9f8Ab3Qz71LmP0xT55"])
def test_a_secret_beside_the_change_is_not_printed(folder, line):
    text, patch = patched(folder, f"{line}\n{RUN} --size 2\n", SIZE)
    assert line[-8:] not in patch.diff and "--size 4" in text and not patch.has_context


def test_a_line_with_a_secret_is_changed_by_hand(folder):
    _, patch = patched(folder, f"{RUN} --size 2 --hub_token open-sesame\n", SIZE)
    assert patch.diff == "" and patch.by_hand == [SIZE]


def test_reread_leaves_the_launch_as_it_was(folder):
    write_files(folder, {"job.sh": jobs.megatron(2, "--tensor-model-parallel-size=2")})
    [launch] = read_launches("job.sh")
    edits = [Edit("program", "--tensor-model-parallel-size", 4), Edit("variable", "A", "b")]
    again = reread(launch, [*edits, Edit("launcher", "--nproc-per-node", 4)])
    sizes = [
        each.sections["megatron"].value("tensor_model_parallel_size") for each in (launch, again)
    ]
    assert sizes == [2, 4] and again.topology.world_size.value == 8
    assert again.env.value("A") == "b" and "A" not in launch.env
    with pytest.raises(NotKnown):
        reread(launch, [Edit("key", "stage", 2, launch.origin)])


# Each style turns a list of flags into a script.
STYLES = (
    lambda flags: f"{RUN} {' '.join(flags)}\n",
    lambda flags: " \\\n    ".join([RUN, *flags]) + "\necho done >&2\n",
    lambda flags: "A=(\n" + "".join(f"  {x} # why\n" for x in flags) + f')\n{RUN} "${{A[@]}}"\n',
    lambda flags: 'A="\n' + "".join(f"  {x} \\\n" for x in flags) + f'"\n{RUN} $A\n',
    lambda flags: f"bash -c '{RUN} {' '.join(flags)}'\n",
)
NAMES = st.sampled_from(["--a", "--a-b", "--b_c", "--size"])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(STYLES),
    st.dictionaries(NAMES, st.sampled_from([" 1", "=1", " $N", " ${M:-2}"]), min_size=1),
    st.dictionaries(NAMES, st.sampled_from([None, 1, 7, "word"]), min_size=1),
)
def test_bash_passes_exactly_the_edited_flags(tmp_path_factory, style, flags, changes):
    folder = tmp_path_factory.mktemp("script")
    os.chdir(folder)
    script = "export N=3 M=5\n" + style([name + value for name, value in flags.items()])
    write_files(folder, {"torchrun": '#!/bin/sh\nshift 3\nprintf "%s\\n" "$@"\n', "job.sh": script})
    (folder / "torchrun").chmod(0o755)

    def passed():
        env = {"PATH": f"{folder}:{os.environ['PATH']}"}
        words = subprocess.check_output(["bash", "job.sh"], env=env, text=True, timeout=60)
        words = words.replace("=", " ").split()
        return dict(zip(words[::2], words[1::2], strict=True))

    expected = {name: str(value) for name, value in (passed() | changes).items() if value}
    _, patch = patched(folder, script, *(Edit("program", *each) for each in changes.items()))
    assert not patch.by_hand and passed() == expected


@pytest.mark.parametrize(
    ("before", "key", "value", "after"),
    [
        ("a: 1  # why\r\nb: 2\r\n", "a", 3, "a: 3  # why\r\nb: 2\r\n"),
        ("\ufeffa: 'x'\n", "a", "y", "\ufeffa: 'y'\n"),
        (
            "a:\n    b: 1 # why\n\n# next\nc: 2",
            "a.d",
            "no",
            'a:\n    b: 1 # why\n    d: "no"\n\n# next\nc: 2',
        ),
        ("a: {}\r\nc:\r\n", "a.b", True, "a:\r\n  b: true\r\nc:\r\n"),
        ("a:\nb: |\n  text\n", "c", 1, "a:\nb: |\n  text\nc: 1\n"),
        ("a: 1\nb: 2\n", "a", None, "b: 2\n"),
        ('{\n\t"a": 1\n}', "b.c", "x", '{\n\t"a": 1,\n\t"b": {"c": "x"}\n}'),
        ('{"a": 1, // why\n "b": 2}', "b", 3, '{"a": 1, // why\n "b": 3}'),
        # The alias would change too.
        ("a: &n 1\nb: *n\n", "a", 2, None),
    ],
)
def test_a_config_keeps_its_form(before, key, value, after):
    assert editing.edited(before, key, value) == after


KEYS = st.sampled_from("abc")
VALUES = st.sampled_from([0, True, "cpu", "no", "1e3", "a b", "it's", [1, 2]])


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.dictionaries(KEYS, VALUES | st.dictionaries(KEYS, VALUES), min_size=1),
    st.lists(KEYS, min_size=1, max_size=2),
    VALUES,
    st.sampled_from([json.dumps, lambda data: json.dumps(data, indent=4), yaml.safe_dump]),
)
def test_any_key_can_be_set(data, path, value, write):
    text = editing.edited(write(json.loads(json.dumps(data))), ".".join(path), value)
    if path[1:]:
        block = data.get(path[0])
        value = {**(block if isinstance(block, dict) else {}), path[1]: value}
    assert yaml.safe_load(text) == data | {path[0]: value}
