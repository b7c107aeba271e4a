"""What is read from job specs, and what is said about those that cannot be read."""

import json
from pathlib import Path

import pytest
import yaml

from tests.jobs.specs import indexed_job, manifest, pbs_script, pod, pytorch_job, resource, sky_task
from tests.support.checking import alarms, check_script
from trainguard.api import InputError

CASES = Path(__file__).parents[1] / "cases" / "jobs"
PYTORCH_JOB = (CASES / "pytorchjob-nnodes-above-replicas" / "job.yaml").read_text()
BAD_CONFIG = '{"train_batch_size": 7, "train_micro_batch_size_per_gpu": 1}'
DEEPSPEED = "torchrun train.py --deepspeed_config"


def check(text):
    return check_script(None, {"job.yaml": text})


def reasons(report):
    return " ".join(each.reason for each in report.not_checked)


def test_resources_and_environment():
    limits = {"limits": {"nvidia.com/gpu": "4", "memory": "64Gi"}}
    selector = {"nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}}
    spec = pytorch_job(pod("torchrun train.py", resources=limits, spec=selector), workers=2)
    (launch,) = spec.check(env={"CUDA_VISIBLE_DEVICES": "0"}).launches
    assert (launch.topology.nodes.value, launch.topology.world_size.value) == (3, 12)
    assert (launch.gpu.value.family, launch.placement.memory_per_node) == ("H100", 64 * 2**30)
    assert launch.command.python.unknown


def test_skypilots_a100_is_the_smaller_one():
    (launch,) = sky_task("torchrun train.py", "A100:8", num_nodes=1).check().launches
    assert "40GB" in launch.gpu.value.name


def test_a_pbs_job_uses_this_machines_packages():
    (launch,) = pbs_script("torchrun train.py", "1:ngpus=4:mem=8gb").check().launches
    assert (launch.command.python.unknown, launch.placement.memory_per_node) == (None, 8 * 2**30)


def test_files_and_variables_come_from_a_config_map_in_the_same_file():
    data = {"ds.json": BAD_CONFIG, "run.sh": f"{DEEPSPEED} $CONFIG\n", "CONFIG": "/etc/c/ds.json"}
    config_map = {**resource("v1", "ConfigMap", None, "files"), "data": data}
    template = pod(
        ["bash", "/etc/c/run.sh"],
        gpus=1,
        envFrom=[{"configMapRef": {"name": "files"}}],
        volumeMounts=[{"name": "c", "mountPath": "/etc/c"}],
        spec={"volumes": [{"name": "c", "configMap": {"name": "files"}}]},
    )
    report = pytorch_job(template, also=[config_map]).check()
    assert alarms(report) == ["error deepspeed-batch-mismatch"]


@pytest.mark.parametrize(
    ("path", "keys", "expected"),
    [
        ("ds.json", {"workdir": "."}, ["error deepspeed-batch-mismatch"]),
        ("~/c.json", {"file_mounts": {"~/c.json": "ds.json"}}, ["error deepspeed-batch-mismatch"]),
        ("ds.json", {}, []),
    ],
)
def test_skypilot_sees_the_files_that_it_copies(path, keys, expected):
    run = f"{DEEPSPEED} {path}".replace("train.py", "--nproc_per_node 2 train.py")
    assert (
        alarms(sky_task(run, files={"ds.json": BAD_CONFIG}, num_nodes=1, **keys).check())
        == expected
    )


@pytest.mark.parametrize("style", ["|", ">-"])
def test_a_finding_names_the_line_inside_a_block_of_text(style):
    end = " \\" if style == "|" else ""
    run = f"  torchrun --standalone{end}\n  --nproc_per_node 4{end}\n  train.py\n"
    (finding,) = check(f"resources: {{accelerators: L4}}\nrun: {style}\n{run}").findings
    assert finding.origin == ("job.yaml", 4)


def test_a_range_of_nodes_is_not_a_number_in_base_sixty():
    report = check(PYTORCH_JOB.replace("- --nnodes=4", "- --nnodes\n                - 1:3"))
    assert (alarms(report), report.launches[0].topology.nodes.value) == ([], 3)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"# A comment\n---\n{text}---\n",
        lambda text: json.dumps(yaml.safe_load(text), indent=2),
        lambda text: yaml.safe_dump(
            {"apiVersion": "v1", "kind": "List", "items": [yaml.safe_load(text)]}
        ),
    ],
)
def test_other_ways_to_save_a_manifest(save):
    assert alarms(check(save(PYTORCH_JOB))) == ["error nodes-never-start"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (PYTORCH_JOB.replace("replicas: 2", "replicas: {{ .Values.workers }}"), "helm template"),
        (PYTORCH_JOB.replace("replicas: 2", "replicas: {{ workers }}"), "Jinja"),
        (PYTORCH_JOB.replace("replicas: 2", "replicas: $WORKERS"), "envsubst"),
        (PYTORCH_JOB.replace("PyTorchJob", "MPIJob"), "MPIJob (kubeflow.org/v1)"),
    ],
)
def test_what_is_not_read_is_named(text, said):
    report = check(text)
    assert not report.launches
    assert said in reasons(report)


def test_an_unsupported_kind_beside_a_supported_one_is_named():
    report = check(f"{PYTORCH_JOB}---\napiVersion: ray.io/v1\nkind: RayJob\n")
    assert len(report.launches) == 1
    assert "RayJob" in reasons(report)


def test_a_command_inside_the_image_is_not_checked():
    report = indexed_job(pod(None)).check()
    assert "may be in the image" in reasons(report)
    assert (
        not manifest(resource("batch/v1", "Job", {"template": pod("ls", gpus=0)})).check().launches
    )


def test_a_syntax_error_names_its_line():
    with pytest.raises(InputError, match=r"job\.yaml:4: not valid YAML"):
        check(PYTORCH_JOB.replace("  name: tune", "\tname: tune"))


def test_a_script_that_submits_a_manifest_is_still_a_script():
    report = check_script(f"kubectl apply -f - <<EOF\n{PYTORCH_JOB}EOF\ntorchrun a.py\n")
    assert [each.program.words[0].text for each in report.launches] == ["a.py"]


def test_a_manifest_with_too_many_roles_is_refused():
    tasks = [{"name": f"t{index}", "replicas": 99_999} for index in range(201)]
    with pytest.raises(InputError, match="more than the limit of 200"):
        manifest(resource("batch.volcano.sh/v1alpha1", "Job", {"tasks": tasks})).check()


@pytest.mark.parametrize(("before", "is_certain"), [("", True), ("source /etc/site.sh; ", False)])
def test_an_image_may_set_variables_but_not_a_node_rank(before, is_certain):
    (launch,) = pytorch_job(pod(before + "torchrun train.py")).check().launches
    assert not launch.env.setting("NCCL_DEBUG").known
    assert launch.env.setting("NODE_RANK").known == is_certain
