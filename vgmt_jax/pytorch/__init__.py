"""Export to Transformers, CTranslate2 and VTLM's format, and import of VTLM checkpoints."""
