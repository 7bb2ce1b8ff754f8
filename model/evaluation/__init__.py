"""Accuracy, intervals, controls and paired tests."""
