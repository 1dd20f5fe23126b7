"""What happens to weights and gradients in a forward and a backward."""
