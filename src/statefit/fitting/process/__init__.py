"""Process models: their likelihood, starts, search and result."""
