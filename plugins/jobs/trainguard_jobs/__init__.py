"""Reads job specs for Kubernetes, SkyPilot and PBS."""
