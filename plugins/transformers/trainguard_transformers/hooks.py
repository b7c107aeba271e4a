"""What this plugin registers."""

# The Trainer runs on Accelerate.
BUILDS_ON = ("accelerate",)
