"""A module for each syntax of calls or reasoning. Each reads it, and gives the grammar that writes it."""
