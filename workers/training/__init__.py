"""The served models as torch modules, with the server's bits and with gradients."""
