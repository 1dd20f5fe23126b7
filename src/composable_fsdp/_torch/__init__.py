"""The private or version-dependent names of torch. tests/test_reach_into_torch.py lists them."""
