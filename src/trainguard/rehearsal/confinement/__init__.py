"""Runs a command so that it can change nothing on this machine and reach nothing beyond it.

Three processes stand between the caller and the command:

    caller (`run`) -> watchdog -> init -> the command

The watchdog stays outside. It enforces the limits, and ends every process when the caller dies.
The init process sets up namespaces or Landlock, and answers the system calls that seccomp passes
to it. Only the standard library is used here.
"""
