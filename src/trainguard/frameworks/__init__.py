"""Tools that every plugin uses to read a framework's flags, configs and releases."""
