from dataclasses import dataclass


@dataclass
class DeepGPUGenerationConfig:
    max_new_tokens: int = 512
    min_tokens: int = 0
    do_sample: bool | None = None
    num_beams: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
