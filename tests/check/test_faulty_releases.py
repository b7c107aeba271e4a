"""Each release that is listed as training wrongly really does so, and its fix does not."""

import sys

import pytest

from tests.support.processes import environment, free_port, run_together
from tools.releases import unpacked
from trainguard.builtin.rules.faulty_releases import entries

# Four micro-batches give the gradients 1, 2, 3 and 4. One step of SGD must subtract their mean.
ZERO_2 = """
import deepspeed, torch
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
model = torch.nn.Linear(8, 1, bias=False)
torch.nn.init.zeros_(model.weight)
config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 4,
          "zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}
optimizer = torch.optim.SGD(model.parameters(), lr=1)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for gradient in (1.0, 2.0, 3.0, 4.0):
    engine.backward(engine(torch.full((1, 8), gradient)).sum())
    engine.step()
print("RIGHT" if model.weight[0, 0].item() == -2.5 else "WRONG")
"""
# Two ranks get the gradients 1 and 4. One step of SGD must subtract their mean on both.
TRAINER = """
import torch
from transformers import Trainer, TrainingArguments
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
    def forward(self, x):
        return {"loss": (self.weight * x).sum()}
model = Model()
arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", report_to=[], max_steps=1,
    per_device_train_batch_size=1, optim="sgd", learning_rate=1, max_grad_norm=0,
    save_strategy="no")
Trainer(model, arguments, train_dataset=[{"x": 1.0}, {"x": 4.0}]).train()
print("RIGHT" if model.weight.item() == -2.5 else "WRONG")
"""
PROGRAMS = {"deepspeed": (ZERO_2, 1), "transformers": (TRAINER, 2)}
BESIDE = {
    "transformers": {"tokenizers": "0.20.3", "huggingface_hub": "0.36.0", "accelerate": "1.1.1"}
}


def test_every_entry_has_a_source_and_a_program_that_shows_it():
    assert {entry["package"] for entry in entries() if entry["sources"]} == set(PROGRAMS)
    assert len(entries()) == len(PROGRAMS)


@pytest.mark.slow
@pytest.mark.parametrize(("which", "outcome"), [("first", "WRONG"), ("fixed", "RIGHT")])
@pytest.mark.parametrize("entry", entries(), ids=lambda entry: entry["package"])
def test_the_real_release(entry, which, outcome, here):
    package = entry["package"]
    program, ranks = PROGRAMS[package]
    releases = {package: entry[which], **BESIDE.get(package, {})}
    path = ":".join(str(unpacked(*each)) for each in releases.items())
    shared = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    jobs = [
        (
            [sys.executable, "-c", program],
            environment(PYTHONPATH=path, RANK=i, LOCAL_RANK=i, **shared),
        )
        for i in range(ranks)
    ]
    results = run_together(jobs, cwd=here)
    output = "".join(each.output for each in results)
    assert all(outcome in each.stdout for each in results), output
    assert ("error[release-trains-wrongly]" in output) == (outcome == "WRONG"), output
