"""Flax modules. They read no files, configs or flags."""
