"""report.html: a self-contained page without scripts or external resources."""
