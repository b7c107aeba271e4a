"""Small helpers that know nothing about launches."""
