"""Our own decoder for the Llama family, on the native kernels or on the torch reference."""
