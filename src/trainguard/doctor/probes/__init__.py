"""What one rank finds out about its own host."""
