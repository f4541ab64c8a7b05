def load_pretrained_config(model_path_or_name):
    return lambda config: None
