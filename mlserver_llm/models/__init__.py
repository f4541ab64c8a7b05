"""The transformers backend's runners: `tuned`, `hooked` and `generate`."""
