"""Kubeflow's PyTorchJob, as of training-operator 1.9, and its TrainJob, as of Trainer 2.3."""

from __future__ import annotations

from trainguard.api import Setting, Unknown, described
from trainguard_jobs.readers.batch import COMPLETION_INDEX
from trainguard_jobs.readers.container import Container, Pod
from trainguard_jobs.readers.spec import Entry, total
from trainguard_jobs.readers.workload import Manifest, Role, Workload, end_indexes, variables
from trainguard_jobs.sections import PodNames


def pytorch_job(root: Entry, manifest: Manifest) -> Workload:
    spec, given_name = root["spec"], root["metadata"]["name"].text
    name = given_name or described("the name of the job")
    specs = {each.key.lower(): each for each in spec["pytorchReplicaSpecs"].children}
    _validate_pytorch_job(spec, specs, manifest)
    specs = {role: specs[role] for role in ("master", "worker") if role in specs}
    counts = {role: each["replicas"].count() for role, each in specs.items()}
    if spec["elasticPolicy"]["metrics"] and "worker" in counts:
        counts["worker"] = counts["worker"].holding(
            Unknown("an autoscaler sets the number of pods")
        )
    pods = total("replicas", list(counts.values())) if counts else spec["replicas"].count(0)
    count_text = pods.raw if pods.known else described("the number of pods")
    processes = spec["nprocPerNode"] or spec["elasticPolicy"]["nProcPerNode"]
    shared = variables({"PET_NNODES": count_text, "PET_NPROC_PER_NODE": "auto"}, pods.origin)
    if processes:
        shared["PET_NPROC_PER_NODE"] = Setting(processes.key, processes.text, processes.origin)
    if "master" in specs:
        address, port = f"{name}-master-0", _port(specs["master"])
        factor = spec["nprocPerNode"].count()
        world = pods.value * factor.value if pods.known and factor.known else count_text
        master = {"MASTER_ADDR": address, "MASTER_PORT": port}
        values = {**master, **{f"PET_{key}": master[key] for key in master}, "WORLD_SIZE": world}
        shared |= variables(values, pods.origin)
    if spec["elasticPolicy"] and "worker" in specs:
        shared |= _elastic_variables(spec["elasticPolicy"], specs["worker"], name)
    roles = []
    for role, entry in specs.items():
        samples = []
        for index in end_indexes(counts[role]):
            pod, rank = f"{name}-{role}-{index}", index + (role == "worker")
            own = variables({"RANK": rank, "PET_NODE_RANK": rank}, entry.origin)
            fields = {"metadata.name": pod, "training.kubeflow.org/replica-index": str(index)}
            samples.append(Pod(pod, pod, shared | own if "master" in specs else shared, fields))
        roles.append(Role(Container.main_of(entry["template"], "pytorch"), counts[role], samples))
    names = None
    if given_name and pods.known:
        prefixes = {f"{name}-{role}": count.value for role, count in counts.items()}
        names = PodNames(name, prefixes, services=list(manifest.of_kind("Service")))
    return Workload(
        "PyTorchJob",
        roles,
        rank_variable="RANK" if "master" in specs else None,
        first_node=f"{name}-{next(iter(specs), 'master')}-0",
        names=names,
        always_trains=True,
        processes_per_node=shared["PET_NPROC_PER_NODE"] if spec["nprocPerNode"] else None,
    )


def _port(replica_spec: Entry) -> str:
    container = replica_spec["template"]["spec"]["containers"].named("pytorch")
    return container["ports"].named("pytorchjob-port")["containerPort"].text or "23456"


def _elastic_variables(policy: Entry, worker: Entry, name: str) -> dict[str, Setting[str]]:
    least = policy["minReplicas"] or policy["maxReplicas"] or worker["replicas"]
    most = policy["maxReplicas"] or least
    nodes = f"{least.text or 1}:{most.text or 1}"
    host = policy["rdzvHost"].text or f"{name}-worker-0"
    endpoint = f"{host}:{policy['rdzvPort'].text or _port(worker)}"
    backend = policy["rdzvBackend"]
    found = {
        "PET_NNODES": Setting("minReplicas:maxReplicas", nodes, least.origin),
        "PET_RDZV_ENDPOINT": Setting("rdzvHost:rdzvPort", endpoint, policy["rdzvHost"].origin),
        "PET_RDZV_BACKEND": Setting("rdzvBackend", backend.text or "c10d", backend.origin),
    }
    for variable, key in (("PET_RDZV_ID", "rdzvId"), ("PET_MAX_RESTARTS", "maxRestarts")):
        if policy[key]:
            found[variable] = Setting(key, policy[key].text, policy[key].origin)
    if policy["standalone"].value is True:
        found["PET_STANDALONE"] = Setting("standalone", "1", policy["standalone"].origin)
    return found


def _validate_pytorch_job(spec: Entry, specs: dict[str, Entry], manifest: Manifest) -> None:
    for role, entry in specs.items():
        containers, replicas = entry["template"]["spec"]["containers"], entry["replicas"]
        if role not in ("master", "worker"):
            cause = f"A PyTorchJob has no replica type {entry.key}"
            manifest.refuse(cause, "Name it Master or Worker.", entry)
        elif containers and not containers.named("pytorch"):
            cause = f"{entry.key} has no container named pytorch"
            manifest.refuse(cause, "Name the training container pytorch.", containers)
        if role == "master" and replicas.count().known and replicas.count().value != 1:
            cause = f"Master has {replicas.count()}, but must have exactly one"
            manifest.refuse(cause, "Set replicas to 1, and add the other pods to Worker.", replicas)
    processes, policy = spec["nprocPerNode"], spec["elasticPolicy"]
    if processes.is_number_or_boolean:
        fix = f'Write nprocPerNode: "{processes.text}".'
        manifest.refuse("nprocPerNode is a number, but must be a string", fix, processes)
    if processes and policy["nProcPerNode"]:
        cause = "nprocPerNode and elasticPolicy's nProcPerNode are both set"
        manifest.refuse(cause, "Keep only nprocPerNode.", policy["nProcPerNode"])
    if policy and "worker" not in specs:
        manifest.refuse("elasticPolicy is set, but there is no Worker", "Add a Worker.", policy)


def train_job(root: Entry, manifest: Manifest) -> Workload:
    trainer, given_name = root["spec"]["trainer"], root["metadata"]["name"].text
    name = given_name or described("the name of the job")
    reference = root["spec"]["runtimeRef"]["name"]
    runtimes = manifest.of_kind("ClusterTrainingRuntime", "TrainingRuntime")
    runtime = runtimes.get(reference.text, reference)["spec"]
    policy = runtime["mlPolicy"]
    is_torch = (
        "torch" in [each.key for each in policy.children] if runtime else "torch" in reference.text
    )
    template = runtime["template"]["spec"]["replicatedJobs"].named("node")["template"]["spec"]
    base = Container.main_of(template["template"], "node")
    container = base._replace(
        command=trainer["command"] or base.command,
        args=trainer["args"] or base.args,
        env=[*base.env, *trainer["env"].children],
        resources=trainer["resourcesPerNode"] or base.resources,
    )
    nodes = (trainer["numNodes"] or policy["numNodes"]).count()
    if not trainer["numNodes"] and not runtime:
        unknown = Unknown("numNodes comes from the runtime", "put the runtime in the same file")
        nodes = Setting("numNodes", unknown, trainer.origin)
    first = f"{name}-node-0-0.{name}"
    shared = variables({"PET_MASTER_ADDR": first, "PET_MASTER_PORT": 29500}, reference.origin)
    count = str(nodes.raw) if nodes.known else described("the runtime's numNodes")
    shared["PET_NNODES"] = Setting("numNodes", count, nodes.origin)
    processes = trainer["numProcPerNode"] or policy["torch"]["numProcPerNode"]
    default = "auto" if "gpu" in str(container.resources.value) else described("numProcPerNode")
    shared["PET_NPROC_PER_NODE"] = Setting(
        "numProcPerNode", processes.text or default, processes.origin
    )
    for entry in trainer["env"].children if is_torch else ():
        if entry["name"].text in (*shared, "PET_NODE_RANK"):
            cause = f"env sets {entry['name'].text}, which the Trainer operator reserves"
            manifest.refuse(cause, "Remove it, and use numNodes and numProcPerNode.", entry)
    pods = []
    for index in end_indexes(nodes):
        own = shared | variables({"PET_NODE_RANK": index}, nodes.origin)
        if not is_torch:
            # Whether the runtime sets these cannot be seen, so torchrun's defaults do not apply.
            own = variables({key: described(f"the runtime's {key}") for key in own}, nodes.origin)
        own |= variables({"JOB_COMPLETION_INDEX": index}, nodes.origin)
        pod = f"{name}-node-0-{index}"
        pods.append(Pod(pod, pod, own, {COMPLETION_INDEX: str(index)}))
    names = None
    if given_name and nodes.known and is_torch:
        services = list(manifest.of_kind("Service"))
        names = PodNames(name, {f"{name}-node-0": nodes.value}, name, services=services)
    return Workload(
        "TrainJob",
        [Role(container, nodes, pods)],
        rank_variable="PET_NODE_RANK",
        first_node=first,
        names=names,
        always_trains=True,
        # The stock runtime adds no variable. Another one may add any.
        has_unseen_variables=not (is_torch and (runtime or reference.text == "torch-distributed")),
        uses_mpi=bool(policy["mpi"])
        or any(each in reference.text for each in ("deepspeed", "mpi", "mlx")),
    )
