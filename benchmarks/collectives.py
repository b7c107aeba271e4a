"""The collective model against published runs, beside two textbook rings and mlsysim.

    python -m benchmarks.collectives [--plot docs/collectives.svg]

Needs scipy, and for the peer's row `pip install mlsysim==0.3.0`.
"""

import argparse
import importlib.util
from pathlib import Path

from benchmarks.nccl_fit import errors, fit, healthy_rows, held_out, predict, spread
from benchmarks.scatter import COLOURS, scatter
from trainguard.cost.collectives.estimate import LARGE_BYTES

HOP_SECONDS = 0.5e-6  # mlsysim's own latencies, here and below


def network_hop(network):
    return (10 if network.fabric != "ib" else 5 if network.nic_gbps >= 400 else 7) * 1e-6


def datasheet_rates(network):
    """Per GPU: inside a domain, and its share of the node's NICs."""
    nics = network.nic_gbps * 1e9 / 8 * network.nics_per_node
    return network.gpu.link_bytes_per_second or network.pcie_rate, nics / network.gpus_per_node


def flat_ring(row, all_nics):
    network = row.network
    rate, nic = datasheet_rates(network)
    hop = HOP_SECONDS
    if network.domains > 1:
        rate, hop = min(rate, nic * (network.domain_gpus if all_nics else 1)), network_hop(network)
    passes = 2 if row.collective == "all_reduce" else 1
    return passes * (network.ranks - 1) * (row.bytes / network.ranks / rate + hop)


def mlsysim(row):
    """Called as its solver calls it. A rack is passed as one node, which favours it."""
    from mlsysim.core.units import Q_
    from mlsysim.physics import communication

    if row.collective != "all_reduce":
        return None
    network = row.network
    size, gpus, hop = Q_(row.bytes, "byte"), round(network.domain_gpus), Q_(HOP_SECONDS, "s")
    link, nic = (Q_(rate, "byte/s") for rate in datasheet_rates(network))
    if network.domains == 1:
        return communication.calc_ring_allreduce_time(size, gpus, link, hop).m_as("s")
    return communication.calc_hierarchical_allreduce_time(
        size, network.domains, gpus, link, nic, hop, Q_(network_hop(network), "s")
    ).m_as("s")


CUTS = {
    "all-reduce": lambda row: row.collective == "all_reduce",
    "from 128 MiB": lambda row: row.collective == "all_reduce" and row.bytes >= LARGE_BYTES,
    "below 128 MiB": lambda row: row.collective == "all_reduce" and row.bytes < LARGE_BYTES,
    "unseen runs": lambda row: row.collective == "all_reduce" and not row.seen,
    "other collectives": lambda row: row.collective != "all_reduce",
}


def print_table(rows, models):
    heads = (f"{name} ({sum(map(wanted, rows))})" for name, wanted in CUTS.items())
    print(f"| Median / p90 error, % | {' | '.join(heads)} |\n{'|---' * (len(CUTS) + 1)}|")
    for name, times in models.items():
        cells = []
        for wanted in CUTS.values():
            pairs = [pair for pair in zip(rows, times, strict=True) if wanted(pair[0]) and pair[1]]
            cells.append(
                "{:.1f} / {:.1f}".format(*errors(*zip(*pairs, strict=True))) if pairs else ""
            )
        print(f"| {name} | {' | '.join(cells)} |")


def plot(rows, models, path):
    def points(times, label):
        pairs = zip(rows, times, strict=True)
        return [(row.seconds, time) for row, time in pairs if time and CUTS[label](row)]

    panels = {name: {c: points(times, c) for c in COLOURS} for name, times in models.items()}
    Path(path).write_text(scatter(panels), encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    rows = healthy_rows()
    constants, unseen = fit(rows), held_out(rows)
    models = {
        "trainguard, site held out": unseen,
        "trainguard, in sample": [predict(row, constants) for row in rows],
        "ring over all NICs": [flat_ring(row, all_nics=True) for row in rows],
        "ring over one NIC": [flat_ring(row, all_nics=False) for row in rows],
    }
    if importlib.util.find_spec("mlsysim"):
        models["mlsysim"] = [mlsysim(row) for row in rows]
    print(f"{len(rows)} timings of {len({row.site for row in rows})} sites\n")
    print_table(rows, models)
    print("\nFit:", ", ".join(f"{k}={v:.3g}" for k, v in constants._asdict().items()))
    print("Spread, small and large:", *(spread(rows, unseen, x).round(2) for x in (False, True)))
    if options.plot:
        plotted = ("trainguard, site held out", "ring over all NICs", "mlsysim")
        plot(rows, {name: models[name] for name in plotted if name in models}, options.plot)


if __name__ == "__main__":
    main()
