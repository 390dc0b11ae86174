"""The coordinate check: activations must not change more in a wider model."""
