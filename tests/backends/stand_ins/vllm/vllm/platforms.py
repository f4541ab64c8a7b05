class Platform:
    device_type = "cuda"

    def is_cpu(self):
        return self.device_type == "cpu"


current_platform = Platform()
