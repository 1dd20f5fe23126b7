"""Units, their hooks, the order of their messages, and agreement between ranks."""
