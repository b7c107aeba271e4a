"""What lets DeepSpeed run in a rehearsal. Only a rehearsal imports the modules in this package."""

# The function that patches each module of DeepSpeed, once that has been imported.
STAND_INS = {
    "deepspeed.ops.op_builder.builder": f"{__name__}.ops:patch_builder",
    "deepspeed.runtime.engine": f"{__name__}.engine:patch_engine",
    "deepspeed.utils.zero_to_fp32": f"{__name__}.checkpoints:patch_conversion",
}
