"""Array operations with back-end tuning; each equals a plain library version."""
