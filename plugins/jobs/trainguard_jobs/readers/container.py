"""Works out a container's command and variables, as the kubelet does."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from trainguard.api import (
    OWN_ADDRESS,
    Document,
    NodeCommand,
    Setting,
    Word,
    described,
    error,
    hole,
    warning,
)
from trainguard_jobs import diagnostics
from trainguard_jobs.readers.launching import RANK_VARIABLES
from trainguard_jobs.readers.spec import Entry
from trainguard_jobs.sections import Unexpanded

if TYPE_CHECKING:
    from trainguard_jobs.readers.workload import Manifest

_REFERENCE = r"\$\$|\$\(([\w.-]+)\)|\$\{(\w+)\}|\$([A-Za-z_]\w*)"
# The kubelet or an admission webhook adds these, so the spec does not show them.
_ADDED_BY_CLUSTER = r"\w+_SERVICE_\w+|(KUBERNETES|RUNAI|TPU|AWS|AZURE|LWS|MEGASCALE)_\w+"
_SHELL = r"(^|/)(ba|z|da)?sh$|\.sh$"
_MAX_VALUE_LENGTH = 2**17


class Pod(NamedTuple):
    title: str
    host: str | None
    # What the operator adds after the container's own variables.
    variables: Mapping[str, Setting[str]]
    # What `fieldRef` can read: the pod's labels and annotations, and "metadata.name".
    fields: Mapping[str, str] = {}


class Container(NamedTuple):
    # The container itself, and the pod template. The template is missing if it is in another file.
    entry: Entry
    template: Entry
    command: Entry
    args: Entry
    env: Sequence[Entry]
    resources: Entry

    @classmethod
    def main_of(cls, template: Entry, usual_name: str = "") -> Container:
        """Return the container that trains: one with GPUs or the usual name, or the first."""
        containers = template["spec"]["containers"]
        with_gpus = (each for each in containers.children if "/gpu" in str(each["resources"].value))
        main = next(with_gpus, None) or containers.named(usual_name) or containers[0]
        env = main["env"].children
        return cls(main, template, main["command"], main["args"], env, main["resources"])

    @property
    def items(self) -> list[Entry]:
        return [*self.command.children, *self.args.children]

    @property
    def has_shell(self) -> bool:
        """Without `command`, the image's entry point may hand the arguments to a shell."""
        return not self.command or any(re.search(_SHELL, each.text) for each in self.items)

    @property
    def has_own_dns(self) -> bool:
        pod = self.template["spec"]
        return any(pod[key].value for key in ("hostname", "hostAliases", "dnsConfig"))

    @property
    def identity(self) -> list[object]:
        """Everything that the launch depends on."""
        pod = self.template["spec"]
        own = [self.entry[key] for key in ("envFrom", "volumeMounts", "workingDir")]
        entries = [*self.items, *self.env, self.resources, *own, pod["volumes"], pod["hostIPC"]]
        return [each.value for each in entries]


class ContainerReader:
    def __init__(self, container: Container, manifest: Manifest) -> None:
        self._container, self._manifest = container, manifest
        self._config_maps = manifest.of_kind("ConfigMap")
        self.unexpanded: dict[str, Unexpanded] = {}
        self.has_unseen_env = False
        self._env_from = self._read_env_from()
        items = container.items
        self._has_shell = container.has_shell
        self._unsplit = [] if self._has_shell else _unsplit_items(items)
        for entry in (*items, *(each["value"] for each in container.env)):
            if entry.is_number_or_boolean:
                name = "an item of command or args"
                if entry.key == "value":
                    name = next(e["name"].text for e in container.env if e.path == entry.path[:-1])
                cause = f"The value of {name} is a number or a boolean, but must be a string"
                manifest.refuse(cause, "Put the value in quotes.", entry)

    def command_on(self, pod: Pod) -> NodeCommand:
        env = dict(self._env_from)
        later = {*(each["name"].text for each in self._container.env), *pod.variables}
        for entry in self._container.env:
            name = entry["name"].text
            value = self._expand(entry["value"].text, env, later, self._may_be_code(entry["value"]))
            if entry["valueFrom"]:
                value = self._value_from(name, entry["valueFrom"], pod)
            env[name] = Setting(name, value, entry["value"].origin)
        env |= pod.variables
        words, unsplit = [], {each.path for each in self._unsplit}
        for item in self._container.items:
            text = self._expand(item.text, env, set(), self._has_shell)
            parts = text.split() if item.path in unsplit else [text]
            words += [Word(part, item.document.start) for part in parts]
        if not self._container.command and words and words[0].text.startswith("-"):
            # These are the arguments of an entry point that cannot be seen.
            words = [Word("sh"), *words] if words[0].text == "-c" else []
        return NodeCommand(words, env, pod.host)

    def _may_be_code(self, value: Entry) -> bool:
        """Return whether a shell may expand a variable's value again, as `eval` does."""
        has_eval = any("eval" in item.text for item in self._container.items)
        return self._has_shell and (has_eval or " " in value.text)

    def report_unsplit_items(self) -> None:
        for item in self._unsplit:
            first = item.text.split()[0]
            message = (
                f"The item that starts with {first} holds several words. Kubernetes starts no "
                "shell that would split them, so they stay one argument and the job fails."
            )
            fix = "Give each word its own item, or run the whole line with bash -c."
            finding = error(message, fix, item.origin)
            self._manifest.context.report(diagnostics.COMMAND_NOT_SPLIT, finding)

    def report_ignored_items(self) -> None:
        items = self._container.items
        if len(items) < 4 or not re.fullmatch(
            r"\S*\b(ba)?sh -\w*c", " ".join(e.text for e in items[:2])
        ):
            return
        # The item after the script is its $0, for which people write a word such as "--".
        is_name = len(items) == 4 and not re.search(r"\s|^--\w|\.py$", items[3].text)
        if not is_name and not re.search(r"\$\{?[\d@*#]|^-", items[2].text):
            message = (
                f"{items[0].text} {items[1].text} runs only the one item that follows it, so the "
                "later items are ignored."
            )
            finding = warning(message, "Write the whole script as one item.", items[3].origin)
            self._manifest.context.report(diagnostics.ITEMS_IGNORED, finding)

    def mounted_files(self) -> dict[str, Document]:
        """Return the files of the mounted ConfigMaps that are in the same manifest."""
        files = {}
        for mount in self._container.entry["volumeMounts"].children:
            source = self._container.template["spec"]["volumes"].named(mount["name"].text)[
                "configMap"
            ]
            paths = {each["key"].text: each["path"].text for each in source["items"].children}
            for entry in self._data(source):
                path = paths.get(entry.key) if paths else entry.key
                if path and not mount["subPath"]:
                    files[os.path.join(mount["mountPath"].text, path)] = entry.document
                elif path == mount["subPath"].text:
                    files[mount["mountPath"].text] = entry.document
        return files

    def _data(self, reference: Entry) -> list[Entry]:
        found = self._config_maps.get(reference["name"].text) if reference else None
        return found["data"].children if found else []

    def _read_env_from(self) -> dict[str, Setting[str]]:
        env = {}
        for source in self._container.entry["envFrom"].children:
            data = self._data(source["configMapRef"])
            self.has_unseen_env |= not data
            for entry in data:
                name = source["prefix"].text + entry.key
                env[name] = Setting(name, entry.text, entry.origin)
        return env

    def _value_from(self, name: str, source: Entry, pod: Pod) -> str:
        reference, path = source["configMapKeyRef"], source["fieldRef"]["fieldPath"].text
        for entry in self._data(reference):
            if entry.key == reference["key"].text:
                return entry.text
        if path in ("status.podIP", "status.hostIP", "spec.nodeName"):
            return described(OWN_ADDRESS) + described(f"of {pod.title}")
        key = re.sub(r"""metadata\.(?:labels|annotations)\[['"](.*)['"]\]""", r"\1", path)
        return pod.fields.get(key, described(f"the value of {name}"))

    def _expand(
        self, text: str, env: Mapping[str, Setting[str]], later: set[str], shell_follows: bool
    ) -> str:
        """Expand `$(NAME)` and `$$`. A reference that nothing will expand becomes a hole."""

        def replace(found: re.Match[str]) -> str:
            written, name = found[0], found[found.lastindex or 0]
            if written == "$$":
                return "$"
            if found[1] and name in env:
                value = str(env[name].raw)
                for placeholder, reference in self.unexpanded.items() if shell_follows else ():
                    if "(" not in reference.written:  # the shell will expand it after all
                        value = value.replace(placeholder, reference.written)
                return value if len(value) * text.count("$(") < _MAX_VALUE_LENGTH else hole(name)
            if found[1]:
                return self._undefined(written, name, name in later)
            if shell_follows:
                return written
            if name not in env and name not in later and not re.fullmatch(RANK_VARIABLES, name):
                return hole(name)  # a placeholder that is filled in before the job is submitted
            cause = "no shell expands it, and Kubernetes expands only the form $(NAME)"
            is_number = name in env and str(env[name].raw).replace(".", "").isdigit()
            fix = f"Write $({name}), or run the command with bash -c."
            return self._leave(Unexpanded(written, cause, fix, is_number))

        return re.sub(_REFERENCE, replace, text)

    def _undefined(self, written: str, name: str, defined_later: bool) -> str:
        if not name.isupper():
            return written  # a command, such as $(nproc)
        if re.fullmatch(_ADDED_BY_CLUSTER, name) or (self.has_unseen_env and not defined_later):
            return hole(name)
        if defined_later:
            cause = f"an env value sees only the entries above it, and {name} is set later"
            return self._leave(Unexpanded(written, cause, f"Use $({name}) in the command itself."))
        cause = f"the container has no variable named {name}"
        return self._leave(
            Unexpanded(written, cause, f"Add {name} to env, or use another variable.")
        )

    def _leave(self, reference: Unexpanded) -> str:
        name = re.sub(r"\W", "", reference.written)
        placeholder = described(f"the unexpanded {name}", 1 + "({".find(reference.written[1]) % 3)
        self.unexpanded[placeholder] = reference
        return placeholder


def _unsplit_items(items: list[Entry]) -> list[Entry]:
    """Return the items that hold a program or a flag, followed by more words."""
    unsplit = [each for each in items[:1] if " " in each.text.strip()]
    for before, item in pairwise(items):
        may_be_value = re.fullmatch(r"--?[\w-]+", before.text)
        if (
            re.match(r"--[\w-]+ +\S|--(nnodes|nproc|node|master|rdzv)\S+ +--", item.text)
            and not may_be_value
        ):
            unsplit.append(item)
    return unsplit
