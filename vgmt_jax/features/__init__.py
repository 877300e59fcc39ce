"""Image loading, feature extractors, and converters from other feature formats."""
