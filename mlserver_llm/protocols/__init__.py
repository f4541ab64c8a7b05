"""One module for each wire format, each over the same `Request` and stream of `Delta`s."""
