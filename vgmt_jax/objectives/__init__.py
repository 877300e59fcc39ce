"""Loss functions, and the masking, dropout and subword noise that they apply to a batch."""
