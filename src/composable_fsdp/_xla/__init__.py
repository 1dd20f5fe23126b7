"""torch_xla: its transport, rendezvous and lockstep schedule, and the barriers that its compiler needs."""
