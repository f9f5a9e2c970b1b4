"""End-to-end trials of the hooks with real agent CLIs and a scripted model."""
