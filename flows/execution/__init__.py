"""Where stages execute: processes, CPU and GPU resources, locks and console output."""
