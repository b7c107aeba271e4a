"""Twelve faults restated from public bug reports, each with a fixed twin.

`programs/*/case.json` names the report, and says what two real gloo ranks did.
"""

# ruff: noqa: E501

import re
from pathlib import Path

import pytest

from tests.rehearsal.models import CONFIGS
from tests.rehearsal.support import (
    H100,
    HUGGING_FACE,
    errors,
    rehearse,
    require_fault,
    require_pass,
)

pytestmark = pytest.mark.frameworks

# The kind of fault, and a part of the line at which it is reported.
EXPECTED = {
    "attribute-read-through-the-wrapper": ("exception", "model.lm_head"),
    "barrier-on-the-other-ranks-only": ("hang", "wait_for_everyone"),
    "every-rank-reads-the-same-batches": ("same-samples", "DataLoader"),
    "generate-bypasses-the-sharded-forward": ("exception", "model.generate"),
    "loss-terms-differ-between-ranks": ("hang", "all_reduce"),
    "reentrant-checkpoint-with-unused-search": ("exception", ".train()"),
    "sharded-model-saved-on-rank-zero-only": ("hang", "= get_model_state_dict"),
    "sync-flag-set-after-forward": ("replicas-drift", "loss = model("),
    "trainable-pooler-never-used": ("exception", "acc.backward"),
    "trains-the-unwrapped-model": ("replicas-drift", "acc.backward"),
    "zero3-loop-length-depends-on-sample": ("hang", "self.project(p)"),
    "zero3-ranks-pick-different-experts": ("hang", "self.experts[e]"),
}
LARGE = ", ".join(f"{key}={value}" for key, value in CONFIGS["1b"].items() if type(value) is int)
FOR_GPUS = {
    r"cpu=True\)": ")",
    r'use_cpu=True,\s+ddp_backend="gloo",': "bf16=True,",
    r'dist.init_process_group\("gloo"\)': 'dist.init_process_group("nccl"); torch.cuda.set_device(dist.get_node_local_rank())',
    r"(?s)LlamaConfig\(\s*vocab_size.*?heads=2": f"LlamaConfig({LARGE}",
    r"(?s)BertConfig\(\s*vocab_size.*?heads=2": "BertConfig(hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16",
    r"DDP\(model\)": "DDP(model.cuda())",
    r'torch.device\("cpu"\)': "torch.cuda.current_device()",
    r"(torch.randint\((3, )?64, \([12], [68]\))\)": r'\1, device="cuda")',
    r"torch.randn\(1, 16\)": 'torch.randn(1, 2048, device="cuda")',
    r"torch.randn\((1 \+ 2 \* rank), 4\)": r'torch.randn(\1, 4, device="cuda")',
    r"input_ids=ids, labels=ids\).loss\)\n    opt.step\(\)\n    opt.zero_grad\(\)\n    seen": "input_ids=ids.cuda(), labels=ids.cuda()).loss)\n    opt.step()\n    opt.zero_grad()\n    seen",
    r"torch.randint\(64, \(12, 8\)\)": "torch.randint(64, (12_000, 8))",
    r"rank == 1 and": "rank > 0 and",
    r"Linear\(4, 16\)": "Linear(4, 2048)",
    r"Linear\(16, 16\)": "Linear(2048, 2048)",
}  # fmt: skip


def read(name, file):
    return (Path(__file__).parent / "programs" / name / file).read_text()


def check(name, faulty, fixed, **fields):
    kind, text = EXPECTED[name]
    line = next(number for number, each in enumerate(faulty.splitlines(), 1) if text in each)
    require_fault(rehearse(faulty, **fields), kind, line)
    require_pass(rehearse(fixed, **fields))


@pytest.mark.parametrize("name", EXPECTED)
def test_fault_is_reported_and_its_twin_passes(name):
    environment = {"DS_ACCELERATOR": "cpu"} if "zero3" in name else {}
    programs = read(name, "train.py"), read(name, "train_fixed.py")
    check(name, *programs, imports=HUGGING_FACE, environment=environment)


def for_gpus(program):
    for pattern, replacement in FOR_GPUS.items():
        program = re.sub(pattern, replacement, program)
    return program


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_the_same_at_full_size_on_64_gpus(name):
    programs = for_gpus(read(name, "train.py")), for_gpus(read(name, "train_fixed.py"))
    fields = {"nodes": 8, "ranks_per_node": 8, "gpu": H100}
    if name == "zero3-ranks-pick-different-experts":
        # With equally many experts on each rank, DeepSpeed's own comparison of the ranks raises.
        assert errors(rehearse(programs[0], **fields)) in (["exception"], ["hang"])
        require_pass(rehearse(programs[1], **fields))
    else:
        check(name, *programs, **fields)
