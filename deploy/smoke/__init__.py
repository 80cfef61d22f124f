"""`samebits smoke`: does a live endpoint give the same bits for the same request?"""
