"""`trainguard.check`: applies the rules to what was read, and builds the report."""
