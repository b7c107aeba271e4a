"""Guards `compute_elastic_config`."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from trainguard.api import Setting, Settings
from trainguard.live import Call, enforce, live_launch
from trainguard_deepspeed.phases import ELASTIC_CALL
from trainguard_deepspeed.readers.loading import load
from trainguard_deepspeed.readers.section import publish
from trainguard_deepspeed.rules.elasticity import elastic_size, elastic_world_size
from trainguard_deepspeed.usage import ELASTIC_ARGUMENTS


def before_compute(call: Call) -> None:
    given = call.get("ds_config")
    if not isinstance(given, Mapping) or "elasticity" not in given:
        return
    launch = live_launch()
    names = "world_size", "return_microbatch", "target_deepspeed_version"
    launch[ELASTIC_ARGUMENTS] = Settings.of({name: call.get(name) for name in names})
    load(launch, Setting("ds_config", {"elasticity": given["elasticity"]}), "deepspeed")
    publish(launch)
    for repair in enforce(launch, phase=ELASTIC_CALL, repairs=(elastic_world_size, elastic_size)):
        if "refuse" in repair.changes:
            errors = sys.modules["deepspeed.elasticity.config"]
            call.refuse(errors.ElasticityConfigError(repair.changes["refuse"]))
        else:
            call.set("world_size", repair.changes["world_size"])
