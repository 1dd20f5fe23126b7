"""Parameters that are stored and sent together, and which of them are gathered now."""
