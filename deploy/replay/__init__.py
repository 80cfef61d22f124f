"""`samebits replay`: checking receipts."""
