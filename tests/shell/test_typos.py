import pytest

from tests.support.scripts import findings, launch, line, read
from trainguard.engine.registry import load_registry
from trainguard.model.files import InputError

SPACE = "shell-space-after-backslash"
COMMENT = "shell-comment-in-continuation"
LOOKALIKE = "shell-lookalike-character"
MISSING = "shell-missing-backslash"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("torchrun t.py \\\n  --a 1 \\ \n  --b 2\n", (SPACE, "error", 2)),
        ("torchrun t.py --a 1 \\  # why\n  --b 2\n", (SPACE, "error", 1)),
        ("srun -N 1 \\ \n  torchrun t.py\n", (SPACE, "error", 1)),
        ("torchrun t.py --a 1 \\ \necho done\n", (SPACE, "warning", 1)),
        ('A="--a 1 \\ \n --b 2"\ntorchrun t.py $A\n', (SPACE, "error", 1)),
        ("torchrun t.py \\\n  # --a 1 \\\n  --b 2\n", (COMMENT, "error", 2)),
        ("torchrun --n 2 \\\n  # the script\n  $SCRIPT\n", (COMMENT, "error", 2)),
        ("torchrun t.py --a 1 # why \\\n  --b 2\n", (COMMENT, "error", 1)),
        ('A="--a 1 \\\n # --b 2 \\\n --c"\ntorchrun t.py $A\n', (COMMENT, "error", 2)),
        ('A="--a 1 \\\n # --b 2 \\\n --c"\neval torchrun t.py $A\n', (COMMENT, "error", 2)),
        ("torchrun t.py \\\n  --a 1\n  --b 2\n", (MISSING, "error", 2)),
        ("torchrun t.py \\\n\n  --b 2\n", (MISSING, "error", 1)),
        ("torchrun t.py\n\n  --b 2\n", (MISSING, "warning", 1)),
        ("#!/bin/bash\r\ntorchrun t.py\r\n", ("shell-crlf", "error", 1)),
        ("#!/bin/bash\n#SBATCH -N 1\r\ntorchrun t.py\n", ("shell-crlf", "error", 2)),
        ("\ufeff#!/bin/bash\n#SBATCH -N 1\ntorchrun t.py\n", ("shell-byte-order-mark", "error", 1)),
        ("\ufeff#!/bin/bash\ntorchrun t.py\n", ("shell-byte-order-mark", "warning", 1)),
        ('C="A=/b torchrun t.py"\n$C\n', ("shell-assignment-as-command", "error", 2)),
        ("srun A=1 torchrun t.py\n", ("shell-assignment-as-command", "error", 1)),
        ("torchrun t.py --out runs\r\n", ("shell-crlf", "warning", 1)),
        ("N=2\r\ntorchrun t.py $N\r\n", ("shell-crlf", "error", 1)),
        ("torchrun \u2013nproc_per_node=2 t.py", (LOOKALIKE, "error", 1)),
        ("torchrun t.py \\\n\xa0 \xa0 --lr 1", (LOOKALIKE, "error", 2)),
        ("torchrun t.py --lr\xa01", (LOOKALIKE, "error", 1)),
        ("torchrun t.py --lr 1\u3000--bf16", (LOOKALIKE, "error", 1)),
        ("torchrun t.py --save \u201cepoch\u201d", (LOOKALIKE, "warning", 1)),
        ("CUDA_VISIBLE_DEVICES=1\ntorchrun t.py", ("shell-variable-not-exported", "note", 1)),
        ("N = 2\ntorchrun $N", ("shell-spaced-assignment", "error", 1)),
        ("N= 2\ntorchrun ${N}", ("shell-spaced-assignment", "error", 1)),
        ("export NCCL_DEBUG =INFO\ntorchrun", ("shell-spaced-assignment", "warning", 1)),
        ("torchrun t.py\nfi\n", ("shell-syntax", "error", 2)),
    ],
)
def test_slip(script, expected):
    assert findings(script) == [expected]
    assert expected[0] in load_registry().rules


@pytest.mark.parametrize(
    "script",
    [
        "torchrun t.py \\\n  --a 1 \\\n  # --b 2 \\\n  # --c 3\necho done\n",
        "torchrun t.py \\\n  --a 1 \\\n\necho done\n",
        "A=(\n  --a 1 # why\n  # --b 2\n  --c\n)\ntorchrun t.py ${A[@]}\n",
        "torchrun t.py --name a\\ b --sep ' ' --mark '#' --end '\\ '\n",
        "echo a \\ \n  --b\ntorchrun t.py\n",
        "if false; then torchrun t.py \\ \n  --b\nfi\ntorchrun t.py\n",
        'C="A=1 torchrun t.py"\neval $C; srun env $C; bash -c "$C"\n',
        'if probe; then C="A=1 torchrun"; else C=python; fi; eval $C t.py\n',
        "torchrun t.py --name a\u2013b --prompt '\u201cno\u201d \u2014he said' --word 你\u3000好",
        "NCCL_A=1 NCCL_B=2; export NCCL_A; NCCL_C=3 torchrun t.py $NCCL_B",
        "A= torchrun t.py; echo A = 1; [ A = B ]; log = 1",
        "# pasted\r\ntorchrun t.py # größe\n",
    ],
)
def test_near_miss(script):
    assert findings(script) == []


def test_no_message_quotes_the_value_of_a_variable():
    script = "#!/bin/sh\n#SBATCH --export=K=hush\nC='K=hush prepare'; $C; eval 'a (hush'\n"
    reading = read(script + "torchrun t.py\n  --key=hush\n")
    said = [
        reading.findings,
        reading.unread,
        *((c.env.gap, c.files.doubt) for c in reading.commands),
    ]
    assert reading.findings
    assert "hush" not in repr(said)


def test_a_script_saved_on_windows_is_still_read():
    command = launch("\ufeff#!/bin/bash\r\n#SBATCH -N 2\r\ntorchrun \\\r\n\t$SLURM_NNODES\r\n")
    assert line(command) == "2"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ('A=1\nB="open\ntorchrun', 'job.sh:2: not valid shell: this " is never closed'),
        ("\nif a; then\ntorchrun", "job.sh:2: not valid shell: this is never closed by 'fi'"),
        ("A=(1\n2", r"job.sh:1: not valid shell: this \( is never closed"),
        ("done", "job.sh:1: not valid shell: unexpected 'done'"),
    ],
)
def test_invalid_shell_is_refused_with_its_place(script, message):
    with pytest.raises(InputError, match=message):
        read(script)
