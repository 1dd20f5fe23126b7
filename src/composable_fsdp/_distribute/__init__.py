"""`distribute_optimizer`: each parameter gets one owner, which steps its full tensor."""
