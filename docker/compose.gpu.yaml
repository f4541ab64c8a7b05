# Laid over compose.yaml: the CUDA image, with every GPU.
services:
  llm:
    image: mlserver-llm-cuda
    build:
      dockerfile: docker/Dockerfile.cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
