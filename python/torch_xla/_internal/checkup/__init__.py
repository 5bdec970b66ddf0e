"""What the doctor finds out about the machine, without starting a device."""
