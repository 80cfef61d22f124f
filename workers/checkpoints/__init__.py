"""Where weights come from: the Hub, safetensors files or a hash. Importing this does not import torch."""
