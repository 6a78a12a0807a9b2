"""Accuracy, calibration, domain shift and the verdict."""
