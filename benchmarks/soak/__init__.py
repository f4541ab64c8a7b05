"""A real server under crashes and crowds: `make soak`."""
