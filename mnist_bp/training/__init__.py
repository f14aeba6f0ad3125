"""Training inside Lightning. No other package imports Lightning."""
