"""The config schema, the stage runner and the work directory."""
