"""Hosts and devices: joining a cluster, accelerators' figures, and whether arrays fit."""
