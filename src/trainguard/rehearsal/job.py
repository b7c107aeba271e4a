"""The description of a job to rehearse. It reaches the supervisor as JSON."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class GpuModel:
    """The GPU that the program is told it has."""

    name: str = "NVIDIA H100 80GB HBM3"
    # What torch can allocate, which is less than nvidia-smi shows.
    memory_bytes: int = 81009 << 20
    capability: tuple[int, int] = (9, 0)
    # False if the launch names no GPU. Then a peak above `memory_bytes` is only a warning.
    stated: bool = False


@dataclass(frozen=True)
class Job:
    """One training program, and how its launcher would start it."""

    interpreter: str
    # The path of a script, or the name of a module if `is_module` is set.
    program: str
    directory: str
    is_module: bool = False
    arguments: tuple[str, ...] = ()
    # What the launch script and the launcher export. It is added to the supervisor's own
    # environment. The engine sets RANK, LOCAL_RANK, WORLD_SIZE and the like.
    environment: dict[str, str] = field(default_factory=dict)
    # Files that the launch script would have written, as absolute path and text. The supervisor
    # writes them before the program starts.
    generated_files: dict[str, str] = field(default_factory=dict)
    nodes: int = 1
    ranks_per_node: int = 1
    # How each process learns its rank. "torchrun" and "deepspeed" set RANK and the like, "slurm"
    # and "mpi" set only the variables of srun and mpirun, and "none" is plain `python train.py`.
    launcher: str = "torchrun"
    # The flag, such as "--local_rank", that the launcher passes as the first argument.
    local_rank_flag: str | None = None
    # The GPUs that each process sees. None means that the launch does not say.
    visible_gpus: int | None = None
    gpu: GpuModel = GpuModel()
    # The host memory of one node, if the job states a limit.
    host_memory_bytes: int | None = None
    # The optimizer steps to take. None means three or more: a cheap program runs for longer.
    steps: int | None = None
    timeout_seconds: float = 300.0
    # The most memory that all processes of the rehearsal may really use.
    real_memory_bytes: int = 8 << 30
    # Pairs of a module and the "module:function" that is called once it has been imported.
    stand_ins: tuple[tuple[str, str], ...] = ()
    # The file of each top-level module or package that holds stand-ins, by its name.
    packages: dict[str, str] = field(default_factory=dict)

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Job:
        fields = json.loads(text)
        gpu = fields["gpu"]
        fields["gpu"] = GpuModel(**{**gpu, "capability": tuple(gpu["capability"])})
        fields["arguments"] = tuple(fields["arguments"])
        fields["stand_ins"] = tuple(map(tuple, fields["stand_ins"]))
        return cls(**fields)


def supervisor_command(job: Job, job_file: str) -> list[str]:
    """Return the command that rehearses `job`, whose JSON is in `job_file`.

    The command must be run confined, with a writable TMPDIR. It ends by itself within the job's
    timeout and a few seconds. Read each line of its standard output with `result.read_message`.
    """
    return [job.interpreter, os.path.join(os.path.dirname(__file__), "start.py"), job_file]
