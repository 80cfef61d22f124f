"""The record of an answer that `samebits replay` checks."""
