"""What this machine has: memory and disks, GPUs, and an interpreter's packages."""
