"""Engines for models that don't schedule themselves: by tokens, or in static batches."""
