"""What `torch.compile` needs of the device."""
