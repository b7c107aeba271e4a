"""A bash reader that executes nothing and writes nothing. `script.read_script` is its entry."""
