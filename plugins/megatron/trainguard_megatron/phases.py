"""The moments in a running job at which a guard applies only some of the rules."""

from trainguard.api import Phase

BRIDGE_TESTED_GPU = Phase("Bridge has tested the GPU for DeepEP or HybridEP")
DISPATCHER_CHOSEN = Phase("the flex dispatcher is chosen, and can still be changed")
