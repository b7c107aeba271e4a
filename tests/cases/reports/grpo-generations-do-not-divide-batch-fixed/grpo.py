from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser  # noqa: F401

script, args, model = TrlParser((ScriptArguments, GRPOConfig, ModelConfig)).parse_args_and_config()
