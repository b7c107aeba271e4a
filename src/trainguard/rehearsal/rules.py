"""The rules of `trainguard rehearse`. Each stands for one kind of Fault."""

from __future__ import annotations

from trainguard.engine.rule import Rule, diagnostic
from trainguard.model.findings import Finding, NotChecked
from trainguard.model.settings import Origin
from trainguard.rehearsal.result import Result

EXCEPTION = diagnostic(
    "rehearse-exception",
    "error",
    """The program raises an exception, or exits with a status other than 0.

    This includes the errors that only a GPU shows, such as a tensor that was left on the host or a
    token id beyond the embedding. If the rehearsal itself may be the cause, the outcome is
    `incomplete` and this rule is not reported.
    """,
)
HANG = diagnostic(
    "rehearse-hang",
    "error",
    """The ranks call different collectives, or one waits for a call that another never makes.

    NCCL matches collectives only by their order. The job hangs until its timeout, crashes, or
    mixes up unrelated data. The finding shows the line that each rank is at. Saving a sharded
    model, evaluating a wrapped model and a backward pass all contain collectives.
    """,
)
SAME_GPU = diagnostic(
    "rehearse-same-gpu",
    "error",
    """Several ranks of a node give NCCL tensors on the same GPU.

    `.cuda()` and `"cuda"` mean GPU 0 until the process calls `torch.cuda.set_device`. Collectives
    on Python objects use that GPU too.
    """,
    evidence="NCCL's check for duplicate GPUs, in init.cc",
)
REPLICAS_DRIFT = diagnostic(
    "rehearse-replicas-drift",
    "error",
    """Data-parallel ranks hold different weights after an optimizer step.

    Each rank then trains a model of its own on a part of the data, and the checkpoint holds only
    one of them. Weights that become equal again, as in local SGD, are not reported. The finding is
    a warning where the program may mean the ranks to differ.
    """,
)
NEVER_UPDATED = diagnostic(
    "rehearse-never-updated",
    "error",
    """Trainable parameters are never updated.

    They are in no optimizer, their optimizer never steps, or no gradient reaches them although the
    loss depends on them. A separate model that nothing trains, such as a teacher, is not reported.
    """,
)
SAME_SAMPLES = diagnostic(
    "rehearse-same-samples",
    "error",
    """Data-parallel ranks train on exactly the same batches of a dataset.

    The average of equal gradients is the gradient of one batch, so the other GPUs add nothing.
    Ranks that share a batch for tensor, pipeline or sequence parallelism are not reported, and
    neither is random data that a benchmark makes up in each step.
    """,
)
PARTIAL_CHECKPOINT = diagnostic(
    "rehearse-partial-checkpoint",
    "error",
    """A checkpoint holds empty tensors, or only one rank's shard of them.

    Under FSDP and ZeRO-3 no rank holds the whole model. Saving a rank's own state succeeds, and
    the loss shows only when the file is loaded. Shards that every rank writes to a file of its own
    are not reported.
    """,
)
GPU_MEMORY = diagnostic(
    "rehearse-gpu-memory",
    "error",
    """The tensors on one GPU need more memory than it has.

    Only tensors are counted. The CUDA context, NCCL's buffers and fragmentation need a few GiB
    more. The finding is a warning if the launch does not name its GPU.
    """,
    evidence="the sizes of the program's tensors, compared with torch's memory tracker",
)
HOST_MEMORY = diagnostic(
    "rehearse-host-memory",
    "error",
    """The tensors that the ranks of one node hold in host memory exceed the job's limit.

    The usual cause is that every rank builds the whole model on the host before it is sharded.
    Only tensors are counted, and only a job that states its limit is judged.
    """,
)
MEMORY_GROWTH = diagnostic(
    "rehearse-memory-growth",
    "error",
    """Memory grows with each training step or evaluation batch, and will run out in that loop.

    The finding is a warning if the length of the loop or the GPU is not known.
    """,
)

_BY_KIND = {
    "exception": (EXCEPTION, "Correct the program at this line, and rehearse it again."),
    "hang": (
        HANG,
        "Make every rank of the group call the same collectives, in the same order and with the "
        "same sizes. Move a save, an evaluation or a barrier out of a condition that holds on only "
        "some ranks, and give every rank the same number of batches.",
    ),
    "same-gpu": (
        SAME_GPU,
        'Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before the first use of a GPU, '
        "and put the tensors on that GPU.",
    ),
    "replicas-drift": (
        REPLICAS_DRIFT,
        "Wrap every trainable parameter before training, call the wrapper and not the module "
        "inside it, and run the last forward pass of each step outside no_sync().",
    ),
    "never-updated": (
        NEVER_UPDATED,
        "Create the optimizer from the final model, and step it after the backward pass and "
        "before zero_grad(). If the parameters are meant to stay, call requires_grad_(False).",
    ),
    "same-samples": (
        SAME_SAMPLES,
        "Give the DataLoader a DistributedSampler or pass it to accelerator.prepare(). If you "
        "draw the samples yourself, add the rank to the seed.",
    ),
    "partial-checkpoint": (
        PARTIAL_CHECKPOINT,
        "Gather the full state dict on every rank before one of them saves it, or have every rank "
        "save with torch.distributed.checkpoint or the framework's own function.",
    ),
    "gpu-memory": (
        GPU_MEMORY,
        "Use a smaller micro-batch, activation checkpointing or more sharding. Evaluate under "
        "torch.no_grad(), and do not keep the results of each batch on the GPU.",
    ),
    "host-memory": (
        HOST_MEMORY,
        "Ask for more host memory, or build the model on the meta device and load its weights on "
        "one rank only.",
    ),
    "memory-growth": (
        MEMORY_GROWTH,
        "Do not keep tensors from one iteration to the next. Keep loss.item() in place of the "
        "loss, and reduce predictions to what you need before you collect them.",
    ),
}


def findings(result: Result) -> list[tuple[Rule, Finding]]:
    """Return each fault with its rule, as `Launch.report` takes them."""
    found = []
    for fault in result.faults:
        rule, fix = _BY_KIND[fault.kind]
        origin = Origin(fault.place.file, fault.place.line)
        severity = rule.severity if fault.certain else "warning"
        finding = Finding(severity, fault.message, fix, origin, ranks=fault.ranks, rule=rule.id)
        found.append((rule, finding))
    return found


def not_checked(result: Result) -> list[NotChecked]:
    return [NotChecked(_BY_KIND[kind][0].id, why) for kind, why in result.not_checked.items()]
