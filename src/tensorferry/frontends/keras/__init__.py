"""The front end for the HDF5 files of Keras 2."""
