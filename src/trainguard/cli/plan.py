"""Find the fastest layout that fits, and print the edit for it. No file is changed."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
from typing import Any

from trainguard.checking.masking import secrets_of
from trainguard.checking.options import reader_for
from trainguard.checking.time_limit import TimeLimit
from trainguard.cli.estimate_time import failure_of, faults_sentence, network_for
from trainguard.cli.formats import printable
from trainguard.cli.network_options import add_network_options, assumed_options
from trainguard.cli.workload_options import (
    add_workload_options,
    place_of,
    read_workloads,
    workload_of,
)
from trainguard.cost.collectives.network import Network
from trainguard.cost.memory.fit import FITS, TIGHT, host_bytes_per_node
from trainguard.cost.time.limits import limits_of
from trainguard.cost.time.step import throughput_of
from trainguard.cost.units import show_bytes, show_seconds
from trainguard.cost.workload import Workload
from trainguard.engine.config import UserConfig
from trainguard.model.files import InputError
from trainguard.model.holes import shown
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown, Unknown
from trainguard.planning.patch import Patch, Script, patch_for, script_of
from trainguard.planning.search import MOST_GROWTH, Layout, Plan, plan
from trainguard.util.redaction import Secrets
from trainguard.util.wording import counted, listed

# A smaller gain than this is within the error of the estimate.
_CLEAR_GAIN = 1.05


def configure(parser: argparse.ArgumentParser) -> None:
    add_workload_options(parser)
    add_network_options(parser)
    add = parser.add_argument
    add(
        "--layout", type=int, default=1, metavar="N", help="the row of the table to print edits for"
    )
    add("--format", choices=("text", "json", "diff"), default="text")


def run(options: argparse.Namespace) -> int:
    """Return 0 if every launch has a layout that fits, and otherwise 1."""
    workloads, failures = read_workloads(options)
    secrets = secrets_of([launch for launch, _ in workloads], env=os.environ)
    if options.format == "diff" and len(workloads) > 1:
        raise InputError("--format diff needs a single launch, since several diffs could conflict")
    reports = []
    for launch, workload in workloads:
        try:
            reports.append(_Report(launch, workload, options, secrets))
        except NotKnown as stop:
            failures.append(secrets.hide(failure_of(launch, stop)))
    if reports and options.format == "json":
        records = [each.record() for each in reports]
        print(
            json.dumps({**records[0], "launches": records} if records[1:] else records[0], indent=2)
        )
    elif reports and options.format == "diff":
        reports[0].write_diff_alone()
    elif reports:
        print("\n".join(each.text() for each in reports), end="")
    if failures:
        raise InputError(printable("; ".join(failures)))
    return 0 if all(each.plan.layouts and not each.plan.doubts for each in reports) else 1


class _Report:
    def __init__(
        self, launch: Launch, workload: Workload, options: argparse.Namespace, secrets: Secrets
    ) -> None:
        self._launch, self._options, self._secrets = launch, options, secrets
        self._network: Network = network_for(launch, options)
        if not self._network.gpu.capacity_bytes:
            raise NotKnown(Unknown(f"the memory of the {self._network.gpu} is not known", "--gpu"))
        self.plan: Plan = plan(launch, workload, self._network, lambda x: workload_of(x, options))
        self._chosen: Layout | None = None
        self._patch = Patch("", os.getcwd(), [], True)
        if layouts := self.plan.layouts:
            if not 1 <= options.layout <= len(layouts):
                raise InputError(
                    f"--layout {options.layout}: the table has rows 1 to {len(layouts)}"
                )
            self._chosen = layouts[options.layout - 1]
            script = _script_of(launch, options) if self._chosen.edits else None
            model = workload.model_name or ""
            self._patch = patch_for(launch, self._chosen.edits, script, secrets, model)

    def record(self) -> dict[str, Any]:
        found, hide = self.plan, self._secrets.hide
        layouts = list(map(self._layout_record, found.layouts))
        return {
            "launch": place_of(self._launch),
            "gpu": self._network.gpu.name,
            "gpus": self._network.ranks,
            "capacity_bytes": self._network.gpu.capacity_bytes,
            "global_batch": found.global_batch,
            "present": self._layout_record(found.present),
            "layouts": [] if found.doubts else layouts,
            "unconfirmed_layouts": layouts if found.doubts else [],
            "safer": self._layout_record(found.safer) if found.safer and not found.doubts else None,
            "not_checked": [hide(shown(each)) for each in (*found.doubts, *found.objections)],
            "diff": self._patch.diff,
            "diff_folder": self._patch.folder,
            "by_hand": list(map(str, self._patch.by_hand)),
            "nodes_needed": found.growth and found.growth.nodes,
            "global_batch_needed": found.growth and found.growth.global_batch,
            "remarks": list(map(hide, self._remarks())),
            "assumptions": list(map(hide, self._assumptions())),
        }

    def _layout_record(self, layout: Layout) -> dict[str, Any]:
        workload, fit = layout.workload, layout.fit
        throughput = throughput_of(workload, self._network, layout.time)
        return {
            "layout": _name_of(workload),
            "micro_batch": workload.micro_batch,
            "accumulation": workload.accumulation or 1,
            "recompute": _recomputation(workload),
            "step_seconds": layout.time.seconds,
            "range_seconds": list(layout.time.likely_range),
            "tokens_per_second": throughput.tokens_per_second,
            "mfu": throughput.mfu,
            "tensor_bytes": fit.tensor_bytes,
            "total_bytes": fit.total_bytes,
            "host_bytes": host_bytes_per_node(fit.memory, self._launch.topology),
            "verdict": fit.verdict,
            "changes": {edit.name: edit.value for edit in layout.edits},
            "edits": [edit.as_json() for edit in layout.edits],
        }

    def text(self) -> str:
        workload, network = self.plan.present.workload, self._network
        assert workload.model is not None
        title = (
            f"{place_of(self._launch)}: {workload.model_name or workload.model.kind} on "
            f"{network.ranks} x {network.gpu}, with a global batch of "
            f"{self.plan.global_batch:,} x {workload.seq_len:,} tokens"
        )
        lines = [title, "", *self._table(), "", *self._summary(), *self._remarks()]
        lines.append(f"Assumed: {'; '.join(self._assumptions())}.")
        lines += ["", *self._instructions()] if self._chosen and self._chosen.edits else []
        head = "".join(printable(self._secrets.hide(line)) + "\n" for line in lines)
        return head + (f"\n{self._patch.masked_diff}" if self._patch.diff else "")

    def write_diff_alone(self) -> None:
        """A part of the edits could give a launch that does not run, so print all or nothing."""
        if self._patch.by_hand:
            edits = listed([str(each) for each in self._chosen.edits] if self._chosen else [])
            raise InputError(printable(f"these edits cannot all be written as a diff: {edits}"))
        if not self._chosen or self.plan.doubts:
            for line in self._summary():
                print(printable(self._secrets.hide(line)), file=sys.stderr)
        print(self._patch.diff, end="")

    def _table(self) -> list[str]:
        found = self.plan
        rows = [("", "layout", "micro-batch", "recompute", "step", "MFU", "memory", "")]
        labelled = [(str(number), each) for number, each in enumerate(found.layouts, 1)]
        if all(each.edits for each in found.layouts):
            labelled.append(("now", found.present))
        for label, layout in labelled:
            record = self._layout_record(layout)
            notes = ["safer"] if layout is found.safer else []
            if not layout.edits:
                notes.append((layout.fit.verdict or "no verdict") if label == "now" else "now")
            batch = f"{record['micro_batch']} x {record['accumulation']}"
            figures = show_seconds(layout.time.seconds), f"{record['mfu']:.0%}"
            memory = show_bytes(layout.fit.total_bytes)
            row = label, record["layout"], batch, record["recompute"], *figures, memory
            rows.append((*row, ", ".join(notes)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return [
            "  ".join(
                f"{cell:{side}{width}}"
                for cell, side, width in zip(row, "><<<>>><", widths, strict=True)
            ).rstrip()
            for row in rows
        ]

    def _summary(self) -> list[str]:
        found, nodes = self.plan, self._network.nodes
        lines = []
        if found.objections:
            reasons = listed([shown(each) for each in found.objections[:3]])
            return [f"No layout can be offered, because {reasons}."]
        if not found.layouts or found.growth:
            without = " without offload" if found.layouts else ""
            lines.append(f"No layout fits on {counted(nodes, 'node')}{without}.")
        if growth := found.growth:
            same = growth.global_batch == found.global_batch
            batch = "the same global batch" if same else f"a global batch of {growth.global_batch}"
            lines.append(
                f"It would fit on {growth.nodes} nodes, with {batch}, for example as "
                f"{_name_of(growth.workload)}, with a micro-batch of {growth.workload.micro_batch} "
                f"and {counted(growth.workload.accumulation or 1, 'accumulation step')}."
            )
        elif not found.layouts:
            lines.append(
                f"No layout was found for up to {nodes * MOST_GROWTH} nodes either. Shorter "
                "sequences, a fused loss or LoRA may help. So may sharding, which is tried only if "
                "the program is known to have a setting for it."
            )
        if found.layouts:
            return lines + self._comparison()
        return lines + [f"Not checked: {shown(reason)}." for reason in found.doubts]

    def _comparison(self) -> list[str]:
        found = self.plan
        best, gain = found.layouts[0], found.present.time.seconds / found.layouts[0].time.seconds
        lines = []
        if found.doubts:
            lines.append(
                f"These layouts are not confirmed, because {shown(listed(found.doubts))}. "
                "Try yours with `trainguard check` and `trainguard rehearse` first."
            )
        if reasons := [each for each in found.present.workload.doubts if each not in found.doubts]:
            lines.append(f"The present layout has no verdict, since {shown(listed(reasons))}.")
        if len(found.present.faults) > len(best.faults):
            lines.append(f"{faults_sentence(found.present.faults)} Layout 1 has fewer faults.")
        elif not best.edits:
            lines.append("The present layout is the fastest that fits with a margin.")
        elif found.present.fit.verdict == FITS and gain < _CLEAR_GAIN:
            lines.append("The present layout fits, and layout 1 is not clearly faster.")
        elif gain >= _CLEAR_GAIN and found.present.fit.verdict in (FITS, TIGHT):
            lines.append(f"Layout 1 is about {gain:.2f} times as fast as the present one.")
        if found.safer:
            row = found.layouts.index(found.safer) + 1
            saved = show_bytes(best.fit.total_bytes - found.safer.fit.total_bytes)
            lines.append(
                f"Layout {row} is safer: it needs {saved} less (--layout {row} selects it)."
            )
        else:
            lines.append("No layout needs clearly less memory than layout 1.")
        return lines

    def _remarks(self) -> list[str]:
        layout = self._chosen or self.plan.present
        remarks = self.plan.remarks(layout.workload)
        if self._chosen and (host := host_bytes_per_node(layout.fit.memory, self._launch.topology)):
            remarks.append(
                f"Offload needs at least {show_bytes(host)} of host memory on each node."
            )
        if layout.faults:
            kept = " The edit does not change that." if layout.edits else ""
            remarks.append(faults_sentence(layout.faults) + kept)
        limits = limits_of(layout.workload, self._network)
        return remarks + [f"Extrapolated: {reason}." for reason in limits]

    def _assumptions(self) -> list[str]:
        assumed = assumed_options(self._options, self._network)
        return [*self.plan.present.workload.assumptions, *assumed]

    def _instructions(self) -> list[str]:
        patch, row = self._patch, self._options.layout
        lines = []
        if patch.by_hand:
            lines.append(f"For layout {row}, make these changes by hand:")
            lines += [f"  {edit}" for edit in patch.by_hand]
        if patch.diff:
            folder = "" if patch.folder == os.getcwd() else f" -d {shlex.quote(patch.folder)}"
            git = "git apply" if patch.has_context else "git apply --unidiff-zero"
            tools = f"`patch -p0{folder}`" + ("" if folder else f" or `{git}`")
            start = "Also apply" if patch.by_hand else f"For layout {row}, apply"
            lines.append(f"{start} this diff with {tools}. Nothing has been changed yet.")
        if patch.masked_diff != patch.diff:
            lines.append("Some values are masked here. Use --format diff for a diff that applies.")
        return lines


def _script_of(launch: Launch, options: argparse.Namespace) -> Script | None:
    cluster = options.nodes, options.gpus_per_node, options.gpu
    reader = reader_for(UserConfig(), TimeLimit(), *cluster, options.assume, None)
    return script_of(launch, reader, options.files, options.trailing)


def _name_of(workload: Workload) -> str:
    name = workload.state.name if workload.state else ""
    name = name.removeprefix("Megatron ").replace(
        " with a distributed optimizer", ", dist. optimizer"
    )
    parallel, gathering = workload.parallel, workload.state and workload.state.gathering
    if gathering and not gathering.reshard_after_forward and "FSDP1" not in name:
        name += ", no resharding"
    if parallel and parallel.chunks > 1:
        name += f", {parallel.chunks} virtual stages"
    if parallel and parallel.expert > 1 and parallel.expert_tensor != parallel.tensor:
        name += f", expert TP {parallel.expert_tensor}"
    return name


def _recomputation(workload: Workload) -> str:
    if workload.recompute is True:
        return "full"
    if workload.recompute:
        return counted(workload.recompute, "layer")
    return "selective" if workload.recompute_attention or workload.recomputed_parts else "none"
