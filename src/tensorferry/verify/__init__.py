"""`tensorferry verify`: compare a converted model with a run of the original. All of it is internal."""
