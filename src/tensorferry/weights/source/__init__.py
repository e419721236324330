"""The weights of a file, gathered into layers, with what the file says of their order and settings."""
