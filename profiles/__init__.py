"""What is known about the device: detected facts, the catalogue, saved measurements and the cost model."""
