"""The parts of a module that take one source layer each, and how each lays out what it takes."""
