"""Each module turns one kind of job spec into jobs for the shell reader."""
