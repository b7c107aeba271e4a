"""What lets Megatron run in a rehearsal. Only a rehearsal imports the modules in this package."""

# The function that patches each module of Megatron, once that has been imported.
STAND_INS = {
    # Megatron looks for its extensions as it loads, so their stand-ins must be there before.
    "torch": f"{__name__}.extensions.importer:install",
    "megatron.core.datasets.utils": f"{__name__}.core:patch_dataset_helpers",
    "megatron.core.dist_checkpointing.validation": f"{__name__}.core:patch_shard_validation",
    "megatron.core.optimizer.optimizer": f"{__name__}.core:patch_optimizers",
    "megatron.core.transformer.moe.moe_utils": f"{__name__}.core:patch_routing",
    "megatron.legacy.fused_kernels": f"{__name__}.core:patch_legacy_kernels",
    "megatron.training.training": f"{__name__}.training:patch_training",
}
