"""`trainguard doctor` tests the nodes of a job, in place of its training script."""
