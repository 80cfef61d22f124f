"""Which tokens each step computes, and which cache blocks hold them. No tensors."""
