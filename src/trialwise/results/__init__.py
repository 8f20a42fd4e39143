"""The data classes that engines return and that storage reads and writes."""
