"""NxD Inference."""
