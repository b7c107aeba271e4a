"""The time of an optimizer step, from the data sheet of the GPU and the model of collectives."""
