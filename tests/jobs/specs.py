"""Builds job specs for tests. A text command runs under bash, and a list runs without a shell."""

import yaml

from tests.support.checking import job

SHARED_MEMORY = {"name": "shm", "mountPath": "/dev/shm"}


def pod(command, gpus=8, env=None, name="pytorch", spec=None, **container):
    words = ["bash", "-c", command] if isinstance(command, str) else command
    entries = [
        {"name": key, "valueFrom" if isinstance(value, dict) else "value": value}
        for key, value in (env or {}).items()
    ]
    container = {
        "name": name,
        "image": "train:1",
        "command": words,
        "env": entries,
        "resources": {"limits": {"nvidia.com/gpu": gpus}},
        "volumeMounts": [SHARED_MEMORY],
        **container,
    }
    return {"spec": {"containers": [container], **(spec or {})}}


def field(path):
    return {"fieldRef": {"fieldPath": path}}


def resource(version, kind, spec, name="tune"):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def manifest(*objects, **options):
    return job(None, {"job.yaml": yaml.safe_dump_all(objects, sort_keys=False)}, **options)


def pytorch_job(master, worker=None, workers=1, also=(), **spec):
    roles = {"Master": {"replicas": 1, "template": master}} if master else {}
    if workers:
        roles["Worker"] = {"replicas": workers, "template": worker or master}
    spec["pytorchReplicaSpecs"] = roles
    return manifest(resource("kubeflow.org/v1", "PyTorchJob", spec), *also)


def train_job(command, runtime="torch-distributed", also=(), **trainer):
    trainer = {
        "numNodes": 2,
        "command": ["bash", "-c", command] if isinstance(command, str) else command,
        "resourcesPerNode": {"limits": {"nvidia.com/gpu": 4}},
        **trainer,
    }
    spec = {"runtimeRef": {"name": runtime}, "trainer": trainer}
    return manifest(resource("trainer.kubeflow.org/v1alpha1", "TrainJob", spec), *also)


def indexed_job(template, also=(), **spec):
    spec = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, **spec}
    return manifest(resource("batch/v1", "Job", {**spec, "template": template}), *also)


def job_set(template, replicas=1, pods=2, **spec):
    inner = {"spec": {"parallelism": pods, "completions": pods, "template": template}}
    spec["replicatedJobs"] = [{"name": "workers", "replicas": replicas, "template": inner}]
    return manifest(resource("jobset.x-k8s.io/v1alpha2", "JobSet", spec))


def volcano_job(template, *plugins):
    tasks = [{"name": name, "replicas": 1, "template": template} for name in ("master", "worker")]
    spec = {"plugins": {name: [] for name in plugins}, "tasks": tasks}
    return manifest(resource("batch.volcano.sh/v1alpha1", "Job", spec))


def sky_task(run, accelerators="H100:8", files=None, **keys):
    task = {"num_nodes": 2, "resources": {"accelerators": accelerators}, "run": run, **keys}
    return job(None, {"task.yaml": yaml.safe_dump(task), **(files or {})})


def pbs_script(body, select="2:ngpus=4:mpiprocs=4", place="scatter"):
    placing = f"#PBS -l place={place}\n" if place else ""
    return job(
        f"#!/bin/bash\n#PBS -l select={select}\n{placing}HEAD=$(head -1 $PBS_NODEFILE)\n{body}\n"
    )
