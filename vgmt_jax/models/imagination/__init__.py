"""The networks that ImagiT adds to a Transformer. Equation numbers refer to its paper."""
