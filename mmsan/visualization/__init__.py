"""Boxes drawn on images, plots and reports."""
