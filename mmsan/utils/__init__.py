"""Errors, files, logging, memory and other helpers that know nothing about detection."""
