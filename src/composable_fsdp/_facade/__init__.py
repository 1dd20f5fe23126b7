"""The DTensor facade, which the `fsdp2` adapter gives to sharded tensors."""
