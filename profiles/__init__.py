"""What is known about the device: detected facts and saved measurements."""
