"""The same operations from stock torch and FlashInfer, with no promise about bits."""
