"""Reads the shape and the size of a Hugging Face model from its metadata."""
