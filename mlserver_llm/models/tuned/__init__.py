"""Our own decoder for the Llama family, on CPU kernels, GPU kernels or the torch reference."""
