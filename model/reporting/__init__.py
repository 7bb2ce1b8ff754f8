"""Formats results as text, HTML, CSV and LaTeX. This package runs no model and does not import torch."""
