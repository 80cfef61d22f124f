"""One decoder for every model family. Importing this does not import torch."""
