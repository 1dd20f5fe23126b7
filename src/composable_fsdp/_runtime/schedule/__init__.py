"""One order of messages for all ranks."""
