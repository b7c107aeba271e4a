"""Published NCCL timings, and the fit of the cost model's constants to them."""

import csv
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from trainguard.cost.collectives.algorithms import Constants, plans
from trainguard.cost.collectives.estimate import LARGE_BYTES
from trainguard.cost.collectives.network import Network
from trainguard.hardware import find_gpu

DATA = Path(__file__).parent / "data"
# Round figures, never the fitted ones: a site that is held out must leave no trace in the fit.
START = Constants(
    link_share=0.8,
    pcie_share=0.75,
    nic_share=0.9,
    switch_share=0.8,
    chain_share=0.8,
    switch_tree_share=0.9,
    ring_fill=1,
    tree_fill=0.5,
    rdma_us=3,
    provider_us=20,
    kernel_us=60,
)


class Row(NamedTuple):
    run: str
    site: str
    collective: str
    network: Network
    bytes: int
    seconds: float
    bus_gbs: float
    # Whether the run was in view when the model's form was chosen.
    seen: bool


def healthy_rows():
    with open(DATA / "nccl_runs.csv") as file:
        runs = {run["run"]: run for run in csv.DictReader(file) if run["healthy"] == "yes"}
    with open(DATA / "nccl_times.csv") as file:
        return [_row(runs[t["run"]], t) for t in csv.DictReader(file) if t["run"] in runs]


def _row(run, time):
    gpu = find_gpu(run["gpu"])
    counts = (int(run[key]) for key in ("nodes", "gpus_per_node", "nic_gbps", "nics_per_node"))
    network = Network(gpu, *counts, run["fabric"], gpu.rack_hosts or 1)
    measured = int(time["bytes"]), float(time["time_us"]) * 1e-6, float(time["busbw_gbs"])
    return Row(run["run"], run["site"], run["collective"], network, *measured, run["seen"] == "yes")


def predict(row, constants):
    candidates = plans(row.collective, row.bytes, row.network, constants)
    return min(plan.seconds(constants) for plan in candidates)


def fit(rows):
    """A robust fit of log time. Shares stay under 1, and a weak prior holds what no row tests."""
    start = np.log(START)
    upper = [0 if name.endswith("_share") else np.inf for name in Constants._fields]

    def residuals(logs):
        constants = Constants(*np.exp(logs).tolist())
        misses = [math.log(predict(row, constants) / row.seconds) for row in rows]
        return [*misses, *(0.1 * (logs - start))]

    robust = {"loss": "soft_l1", "f_scale": 0.1}
    best = least_squares(residuals, start, bounds=(-np.inf, upper), ftol=1e-4, **robust)
    return Constants(*np.exp(best.x).tolist())


def held_out(rows):
    """Each row's time, as predicted by a fit that never saw the row's site."""
    sites = {row.site for row in rows}
    fits = {site: fit([row for row in rows if row.site != site]) for site in sites}
    return [predict(row, fits[row.site]) for row in rows]


def errors(rows, predicted):
    """The median and the 90th percentile of the absolute error, in percent."""
    misses = [abs(time / row.seconds - 1) * 100 for row, time in zip(rows, predicted, strict=True)]
    return np.percentile(misses, [50, 90])


def spread(rows, predicted, large):
    """Measured over predicted time, at the 10th and the 90th percentile."""
    pairs = zip(rows, predicted, strict=True)
    ratios = [row.seconds / time for row, time in pairs if (row.bytes >= LARGE_BYTES) == large]
    return np.percentile(ratios, [10, 90])
