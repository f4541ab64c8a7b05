"""The sampler twice over, `host` in numpy and `device` in torch, under the same `rules`."""
