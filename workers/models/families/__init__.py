"""A module for each model family. Importing these does not import torch."""
