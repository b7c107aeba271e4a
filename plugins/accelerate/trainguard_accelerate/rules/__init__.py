"""The rules of the launcher, FSDP and the parallel sizes, with one topic in each module."""
