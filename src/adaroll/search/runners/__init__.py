"""The ways to run nodes of the token tree through a model."""
