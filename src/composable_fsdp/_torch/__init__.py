"""Every private or version-dependent name of torch that the library uses."""
