"""One module for each command: it declares the flags and calls one public function."""
