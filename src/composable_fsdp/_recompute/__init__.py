"""What the modules of `checkpoint_module` keep between forward and backward, and where."""
