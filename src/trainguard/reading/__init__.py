"""Turns an input into launches, by calling the plugins' readers in order."""
