"""Metrics, significance tests, the quality gate and model selection.

Everything here is a pure function of arrays and configuration: no file is read or written.
"""
