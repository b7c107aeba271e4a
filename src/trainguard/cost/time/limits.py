"""Where a step time goes beyond the published runs that it has been compared with."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.cost.collectives.network import Network
from trainguard.cost.workload import Sharding, Workload

_MEASURED_FAMILIES = ("A100", "H100", "B200", "B300", "GB200", "GB300")


def limits_of(workload: Workload, network: Network) -> Iterator[str]:
    """Yield a clause for each part of the estimate that has not been validated."""
    sharding, state = workload.sharding or Sharding(), workload.state
    if network.gpu.family not in _MEASURED_FAMILIES:
        yield f"no published run is on the {network.gpu}"
    if network.link == "PCIe" and network.ranks > 1:
        yield "no published run has GPUs that communicate over PCIe"
    if sharding.offload_optimizer or sharding.offload_weights:
        yield "no published run uses offload, whose speed depends on the host"
    if sharding.stage > 1 and state and state.name.startswith("ZeRO"):
        yield "no published run uses ZeRO-2 or ZeRO-3"
    if workload.quantization_bits:
        yield "no published run has quantized weights"
    if workload.model and not workload.model.shape_known:
        yield "the layers of this model are not known, so a dense decoder of its size is timed"
    elif workload.model and workload.model.other_parameters:
        yield "only the language model is timed"
