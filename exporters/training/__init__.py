"""Trains drafters. Only this package needs torch."""
