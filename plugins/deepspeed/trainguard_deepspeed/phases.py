"""The moments in a worker at which the guards apply rules. Each knows more than the one before."""

from trainguard.api import Phase

# No rule names this phase, so only the reader's diagnostics apply.
LOAD_FAILED = Phase("a DeepSpeed config could not be loaded")
CONFIG_LOADED = Phase("a DeepSpeed config is loaded, and the program may still complete it")
CONFIG_PARSED = Phase("DeepSpeed parses its config")
CONFIG_COMPLETE = Phase("a DeepSpeed config is ready for training")
ELASTIC_CALL = Phase("compute_elastic_config is called")

# For `phases=`: a rule applies from the first moment at which its answer is certain.
ONCE_COMPLETE = (CONFIG_COMPLETE,)
ONCE_PARSED = (CONFIG_PARSED, *ONCE_COMPLETE)
ONCE_LOADED = (CONFIG_LOADED, *ONCE_PARSED)
