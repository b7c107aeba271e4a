"""Rules, the plugins that declare them, and the user's configuration of both."""
