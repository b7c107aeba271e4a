"""The commands that the shell reader emulates."""
