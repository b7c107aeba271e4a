"""Score the step time of published GPU runs, beside mlsysim and llm-analysis.

    python -m benchmarks.step_time [--runs FILE]

Each peer is scored if it can be imported. trainguard gets only the launch script of a run, and the
peers get its numbers directly. A comparison covers the runs for which both give a time.
"""

import argparse
import collections
import functools
import importlib.util
import itertools
import logging
import math
import statistics
import tempfile
import warnings
from pathlib import Path

from benchmarks import published_runs
from trainguard.api import NotKnown
from trainguard.checking.api import read_launches
from trainguard.cost.collect import describe
from trainguard.cost.collectives.network import Network
from trainguard.cost.time.step import Calibration, step_time
from trainguard.hardware.catalogue import find_entry

# Outside this range of MFU a run has collapsed or is misreported. It counts only for regret.
PLAUSIBLE_MFU = (0.05, 0.8)
SMALLEST_SWEEP = 4
PEER_EFFICIENCY = 0.5
# The values that are tried for each field of Calibration.
CALIBRATION_GRID = ((1e-3, 1.5e-3, 2e-3, 2.5e-3), (1, 1.25, 1.5), (1, 1.1, 1.2))
# Sources that share their authors and their software are left out together.
SITES = {"vtrain-single": "vtrain", "vtrain-multi": "vtrain", "dgxc": "megatron-bridge"}

_find_entry = functools.cache(find_entry)


def entry_of(row):
    return _find_entry(row["gpu"])[0]


def network_of(row):
    network = Network.usual(entry_of(row).gpu, row["nodes"], row["gpus_per_node"])
    if row["node_gbps"]:
        network = network._replace(nic_gbps=row["node_gbps"] / row["gpus_per_node"])
    return network._replace(fabric="efa" if row["network"] == "efa" else "ib")


def workload_of(row):
    with tempfile.TemporaryDirectory() as folder:
        script = published_runs.launch_of(row, Path(folder))
        [launch] = read_launches(script, **published_runs.cluster_of(row))
        return describe(launch)


def trainguard_seconds(row, workload, calibration):
    seconds = step_time(workload, network_of(row), calibration).seconds
    return seconds * row["global_batch"] / workload.global_batch


def parameters(row, experts):
    attention = 2 * row["hidden"] * row["head_dim"] * (row["heads"] + row["kv_heads"])
    mlp = (2 + row["gated"]) * row["hidden"] * row["ffn"] * (experts or 1)
    return row["layers"] * (attention + mlp) + row["hidden"] * row["vocab"] * (2 - row["tied"])


def mlsysim(row):
    from mlsysim.core.units import Q_
    from mlsysim.engine.solvers.distributed import DistributedModel
    from mlsysim.hardware.types import ComputeCore, HardwareNode, MemoryHierarchy
    from mlsysim.models.types import SparseTransformerWorkload, TransformerWorkload
    from mlsysim.systems.types import Fleet, NetworkFabric, Node

    entry, network = entry_of(row), network_of(row)
    peak = Q_(entry.flops, "flop/s")
    gpu = HardwareNode(
        name=row["gpu"],
        release_year=2024,
        compute=ComputeCore(peak_flops=peak, precision_flops={"fp8": 2 * peak}),
        # These runs did fit, so no model may charge for offloading.
        memory=MemoryHierarchy(capacity=Q_(1e6, "GB"), bandwidth=Q_(entry.memory_bandwidth, "B/s")),
    )
    node = Node(
        name="node",
        accelerator=gpu,
        accelerators_per_node=row["gpus_per_node"],
        intra_node_bw=Q_(network.link_rate, "B/s"),
    )
    fabric = NetworkFabric(name="network", bandwidth=Q_(network.nic_rate, "B/s"))
    shape = {
        "name": "model",
        "architecture": "Transformer",
        "parameters": Q_(parameters(row, row["experts"]), "param"),
        "layers": row["layers"],
        "hidden_dim": row["hidden"],
        "heads": row["heads"],
        "kv_heads": row["kv_heads"],
    }
    model = TransformerWorkload(**shape)
    if row["experts"]:
        model = SparseTransformerWorkload(
            **shape,
            active_parameters=Q_(parameters(row, row["topk"]), "param"),
            experts=row["experts"],
            active_experts_per_token=row["topk"],
        )
    result = DistributedModel().solve(
        model,
        Fleet(name="fleet", node=node, count=row["nodes"], fabric=fabric),
        batch_size=row["global_batch"],
        precision="fp8" if "fp8" in row["precision"] else "fp16",
        efficiency=PEER_EFFICIENCY,
        tp_size=row["tp"],
        pp_size=row["pp"],
        ep_size=row["ep"],
        v_stages=row["vpp"],
        microbatch_count=max(1, row["global_batch"] // row["dp"] // row["micro_batch"]),
        zero_stage=row["zero_stage"] or 0,
        is_lora=bool(row["lora_rank"]),
        activation_recomputation=row["recompute"] == "full",
        overlap_comm=True,
        seq_len=row["seq"],
    )
    return result.step_latency_total.m_as("s")


def llm_analysis(row):
    from llm_analysis.analysis import ActivationRecomputation, DSZeRO, LLMAnalysis
    from llm_analysis.config import GPUConfig, ModelConfig, ParallelismConfig

    entry, network = entry_of(row), network_of(row)
    # It has no context parallelism, and a gated MLP is given as a wider plain one.
    replicas = row["dp"] * row["cp"]
    model = ModelConfig(
        "model",
        row["layers"],
        row["heads"],
        row["hidden"],
        row["vocab"],
        row["seq"],
        row["kv_heads"],
        ffn_embed_dim=row["ffn"] * (2 + row["gated"]) // 2,
        moe_num_experts=row["experts"] or 1,
        moe_top_k=row["topk"] or 1,
    )
    rates = (entry.memory_bandwidth / 1e9, network.link_rate / 1e9, 8e-6, entry.flops / 1e12)
    gpu = GPUConfig("gpu", 1e6, *rates, inter_node_bandwidth_in_GB_per_sec=network.nic_rate / 1e9)
    layout = ParallelismConfig(row["tp"], row["pp"], replicas)
    analysis = LLMAnalysis(model, gpu, parallelism_config=layout, flops_efficiency=PEER_EFFICIENCY)
    recompute = {"full": "FULL", "selective": "SELECTIVE"}.get(row["recompute"], "NONE")
    result = analysis.training(
        batch_size_per_gpu=row["micro_batch"],
        gradient_accumulation_steps=max(1, row["global_batch"] // row["dp"] // row["micro_batch"]),
        seq_len=row["seq"],
        activation_recomputation=ActivationRecomputation[recompute],
        ds_zero=DSZeRO(row["zero_stage"] or 0),
        flash_attn="flash" in row["attention"],
    )
    return result["latency_per_iter"] / row["cp"]


def timed_runs(path=published_runs.RUNS):
    rows = published_runs.rows(path)
    return [row for row in rows if row["step_seconds"] and row["source"] != "megatron-ci"]


def predictions(rows, model):
    """Return the model's answer for each run, or None where it refuses the run."""

    def attempt(row):
        try:
            return model(row)
        except (published_runs.Inexpressible, NotKnown, AssertionError, ValueError):
            return None

    return list(map(attempt, rows))


def ratios(runs):
    """Return measured over predicted time. `runs` holds pairs of a row and its prediction."""
    low, high = PLAUSIBLE_MFU
    return [row["step_seconds"] / each for row, each in runs if low <= row["implied_mfu"] <= high]


def errors(runs):
    return [100 * abs(1 / ratio - 1) for ratio in ratios(runs)]


def regrets(runs):
    """For each sweep, return the percentage of throughput that the predicted best layout loses."""
    sweeps = collections.defaultdict(list)
    for row, predicted in runs:
        share = row["nodes"] * row["gpus_per_node"] / row["global_batch"] / row["seq"]
        sweeps[row["sweep"]].append((predicted * share, 1 / (row["step_seconds"] * share)))
    losses = []
    for sweep in (each for each in sweeps.values() if len(each) >= SMALLEST_SWEEP):
        best = min(cost for cost, _ in sweep)
        picks = [rate for cost, rate in sweep if math.isclose(cost, best)]
        losses.append(100 * (1 - statistics.mean(picks) / max(rate for _, rate in sweep)))
    return losses


def by_source(rows, predicted):
    sources = collections.defaultdict(list)
    for row, seconds in zip(rows, predicted, strict=True):
        if seconds:
            sources[row["source"]].append((row, seconds))
    return sources


def calibrate(rows, workloads):
    """Return each run's time with constants chosen without its site, and the best for all sites."""
    timed = list(zip(rows, workloads, strict=True))
    seconds = {
        each: [workload and trainguard_seconds(row, workload, each) for row, workload in timed]
        for each in itertools.starmap(Calibration, itertools.product(*CALIBRATION_GRID))
    }
    medians = {
        each: {
            name: statistics.median(errors(runs)) for name, runs in by_source(rows, found).items()
        }
        for each, found in seconds.items()
    }

    @functools.cache
    def best_without(site):
        def total(each):
            return sum(v for name, v in medians[each].items() if SITES.get(name, name) != site)

        return min(medians, key=total)

    sites = [SITES.get(row["source"], row["source"]) for row in rows]
    return [seconds[best_without(site)][i] for i, site in enumerate(sites)], best_without(None)


def print_scores(name, rows, predicted):
    print(f"\n{name}\n{'source':18}{'runs':>6}{'median':>8}{'p90':>6}{'ratio':>7}  sweeps  regret")
    scores, spreads = collections.defaultdict(list), []
    for source, runs in by_source(rows, predicted).items():
        found, losses = sorted(errors(runs)), regrets(runs)
        median, p90 = statistics.median(found), found[math.ceil(0.9 * len(found)) - 1]
        scores["median error"].append(median)
        scores["p90 error"].append(p90)
        spreads += statistics.quantiles(ratios(runs), n=101, method="inclusive")
        line = f"{source:18}{len(found):6}{median:8.1f}{p90:6.0f}"
        line += f"{statistics.median(ratios(runs)):7.2f}"
        if losses:
            scores["regret"].append(statistics.mean(losses))
            line += f"{len(losses):8}{statistics.mean(losses):8.1f}"
        print(line)
    means = ", ".join(f"{key} {statistics.mean(each):.1f}%" for key, each in scores.items())
    low, *_, high = statistics.quantiles(spreads, n=10)
    print(f"Mean of the sources: {means}")
    print(f"Measured over predicted time, 10th to 90th percentile: {low:.2f} to {high:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=published_runs.RUNS)
    rows = timed_runs(parser.parse_args().runs)
    logging.disable(logging.WARNING)  # llm-analysis logs every step
    warnings.simplefilter("ignore", UserWarning)
    ours, best = calibrate(rows, predictions(rows, workload_of))
    print(f"Best for all sites: {best}\nIn the product:     {Calibration()}")
    print_scores("trainguard, each site left out of the calibration", rows, ours)
    for peer in (mlsysim, llm_analysis):
        if importlib.util.find_spec(peer.__name__):
            theirs = predictions(rows, peer)
            both = [(a, b) if a and b else (None, None) for a, b in zip(ours, theirs, strict=True)]
            print_scores(peer.__name__, rows, [each for _, each in both])
            print_scores(f"trainguard on the runs of {peer.__name__}", rows, [x for x, _ in both])


if __name__ == "__main__":
    main()
