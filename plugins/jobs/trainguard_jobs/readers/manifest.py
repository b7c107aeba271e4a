"""Reads a Kubernetes manifest, which may hold several documents."""

from __future__ import annotations

import re

from trainguard.api import Document, InputContext, InputError, listed
from trainguard_jobs.readers import batch, kubeflow, volcano
from trainguard_jobs.readers.spec import Entry, NotYaml, read_documents
from trainguard_jobs.readers.workload import Manifest, read_workload

# By API group and kind.
_READERS = {
    ("kubeflow.org", "PyTorchJob"): kubeflow.pytorch_job,
    ("trainer.kubeflow.org", "TrainJob"): kubeflow.train_job,
    ("jobset.x-k8s.io", "JobSet"): batch.job_set,
    ("batch", "Job"): batch.job,
    ("batch.volcano.sh", "Job"): volcano.job,
}
_SUPPORTED = "PyTorchJob, TrainJob, JobSet, Job and Volcano's Job"
_MOST_ROLES = 200
_MARKERS = {"{{": "a Helm or Jinja template", "$": "an envsubst template"}
_RENDER = {"{{": "`helm template`", "$": "`envsubst`"}
# The text below these keys is for the container, where `$NAME` and `{{` have their own meanings.
_FREE_TEXT = {"command", "args", "value", "annotations", "subPathExpr"}


def read(document: Document, context: InputContext) -> bool:
    code = re.sub(r"(?m)^[ \t]*#.*", "", document.text)
    if re.search(r"\{\{-?[^{}\n]*\.(Values|Release|Chart)\b", code):
        return _ask_to_render(context, "{{")
    try:
        roots = read_documents(document)
    except NotYaml as fault:
        if marker := re.search(r"\{\{|\$(?=\{\w+\})", code):
            return _ask_to_render(context, marker[0], f" ({fault})")
        raise
    objects = [each for root in roots for each in (root, *root["items"].children)]
    objects = [each for each in objects if each["kind"].text and each["apiVersion"].text]
    if not objects:
        return False
    supported = [each for each in objects if _type_of(each) in _READERS]
    if marker_text := next(filter(None, map(_template_marker, supported)), None):
        return _ask_to_render(context, marker_text)
    others = [each for each in objects if each not in supported]
    manifest = Manifest(context, objects)
    roles = [
        each["spec"][key].children for each in supported for key in ("tasks", "replicatedJobs")
    ]
    if len(supported) + sum(map(len, roles)) > _MOST_ROLES:
        limit = f"the limit of {_MOST_ROLES} jobs, tasks and replicated jobs"
        raise InputError(f"{document.start.file}: more than {limit}")
    for each in supported:
        read_workload(_READERS[_type_of(each)](each, manifest), manifest)
    _name_unsupported(context, others, bool(supported))
    return True


def _type_of(root: Entry) -> tuple[str, str]:
    return root["apiVersion"].text.partition("/")[0], root["kind"].text


def _template_marker(root: Entry) -> str | None:
    for each in root.descendants():
        free_text = not _FREE_TEXT.isdisjoint(each.path)
        if not free_text and (found := re.search(r"\{\{|\$(?=\{?[A-Za-z_])", each.text)):
            return found[0]
    return None


def _ask_to_render(context: InputContext, marker: str, detail: str = "") -> bool:
    advice = f"Render it first, for example with {_RENDER[marker]}, and check the result"
    context.explain_no_launch(f"this seems to be {_MARKERS[marker]}{detail}. {advice}")
    return True


def _name_unsupported(context: InputContext, others: list[Entry], any_supported: bool) -> None:
    def runs_pods(root: Entry) -> bool:
        kind = root["kind"].text
        has_pods = any(each.key == "containers" for each in root.descendants())
        return (has_pods or kind.endswith("Job")) and not kind.endswith("TrainingRuntime")

    unread = list(filter(runs_pods, others)) if any_supported else others
    kinds = listed(
        dict.fromkeys(f"{each['kind'].text} ({each['apiVersion'].text})" for each in unread)
    )
    reason = f"trainguard does not read the Kubernetes kind {kinds}"
    if not any_supported:
        context.explain_no_launch(f"{reason}. It reads {_SUPPORTED}")
    elif unread:
        context.not_checked(reason)
