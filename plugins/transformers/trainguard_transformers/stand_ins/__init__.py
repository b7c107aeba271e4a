"""What transformers needs in order to run in `trainguard rehearse`. A real job never loads it."""

STAND_INS = {
    "transformers.trainer": f"{__name__}.trainer:shorten_training",
    "transformers.modeling_utils": f"{__name__}.models:invent_missing_weights",
    "transformers.generation.stopping_criteria": f"{__name__}.models:shorten_generation",
    "transformers.utils.import_utils": f"{__name__}.models:switch_off_hub_kernels",
}
