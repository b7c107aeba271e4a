"""What runs inside each process of the program: the stand-ins for GPUs and for other ranks."""
