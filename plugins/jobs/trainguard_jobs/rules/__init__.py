"""Rules about what a job spec gives to the launch inside it."""
