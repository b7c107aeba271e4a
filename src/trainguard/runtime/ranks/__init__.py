"""How the ranks of a job exchange facts through the job's own store."""
