"""What stays on the device: the weight cache, and the budget that sizes it."""
