"""What a server shows and keeps of its own work: metrics, and the record of rollouts."""
