"""The frequency domain: measuring a response, and fitting models to it."""
