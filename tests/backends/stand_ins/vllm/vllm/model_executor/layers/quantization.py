QUANTIZATION_METHODS = ["awq", "gptq", "fp8", "bitsandbytes", "compressed-tensors"]
