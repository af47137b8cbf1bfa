"""Widening whole recordings and live audio at any rate, with the models that suit it."""
