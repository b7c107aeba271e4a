"""Settings that a training tool refuses together, or that make its job fail."""
