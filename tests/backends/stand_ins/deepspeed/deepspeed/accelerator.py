class CUDA_Accelerator:
    def device_name(self):
        return "cuda"

    def device_count(self):
        return 2

    def set_device(self, device_index):
        pass

    def total_memory(self):
        return 80_000_000_000

    def communication_backend_name(self):
        return "gloo"


def get_accelerator():
    return CUDA_Accelerator()
