"""Audits of answers: `samebits replay` recomputes them, and `samebits diff` compares two runs."""
