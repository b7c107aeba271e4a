"""Reads the recipes of a made-up tool, which is started as `toytrain.py RECIPE.yaml`.

The plugin only translates the recipe's keys. The built-in rules for the Trainer, FSDP and
DeepSpeed then check them, and their findings show the recipe's own key and line.
"""

from trainguard.hookspecs import hookimpl

BUILDS_ON = ("transformers",)

# Each key of a recipe, with the field that it sets and the tool's default.
TRAINER_KEYS = {
    "batch": ("per_device_train_batch_size", 1),
    "half": ("fp16", False),
    "brain_half": ("bf16", True),
    "evaluate_each": ("eval_strategy", "epoch"),
    "save_each": ("save_strategy", "epoch"),
    "keep_best": ("load_best_model_at_end", False),
    "sharding": ("fsdp", None),
}
MODEL_KEYS = {"base": ("model", None), "tokens": ("seq_len", 2048)}


# The Trainer's reader must run after this one.
@hookimpl(tryfirst=True)
def trainguard_read_program(launch):
    words = launch.program.words
    if len(words) != 2 or not words[0].text.endswith("toytrain.py"):
        return
    from trainguard.api import Settings, find_config, read_config
    from trainguard_transformers.sections import RECIPE, ModelOptions, Recipe

    # These two report a missing file or a syntax error, and then raise NotKnown.
    document = find_config(launch, launch.program.files, words[1].setting("the recipe"))
    recipe = read_config(launch, document, "yaml", "toytrain").settings()

    def translate(keys):
        return {field: recipe.setting(key, default) for key, (field, default) in keys.items()}

    trainer = Settings(translate(TRAINER_KEYS), recipe.origin)
    launch[RECIPE] = Recipe("toytrain", trainer, ModelOptions(translate(MODEL_KEYS)))
