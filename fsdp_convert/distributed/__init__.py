"""One process or many: the group, torchrun, heartbeats, and reads from another rank."""
