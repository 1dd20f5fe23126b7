"""torch_xla: its transport, its rendezvous, and the barriers that its compiler needs."""
