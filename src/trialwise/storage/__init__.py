"""Files on disk: `ResultStore`, the fit file, a study's directory, tables and migrations."""
