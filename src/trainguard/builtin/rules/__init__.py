"""Rules that hold for any framework, with one topic in each module."""
