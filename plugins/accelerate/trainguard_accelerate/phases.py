"""The moments in a worker at which the guards apply rules."""

from trainguard.api import Phase

TRAINING_ARGUMENTS_SET = Phase("the Trainer's arguments are set")
FSDP_OPTIONS_SET = Phase("the FSDP plugin's fields are set")
SHARDING_CHOSEN = Phase("it is certain that FSDP runs")
WRAP_POLICY_FINAL = Phase("no code can add a wrap policy any more")
SIZES_SET = Phase("the parallel sizes are set")
ACCELERATOR_CREATED = Phase("the Accelerator is created")
