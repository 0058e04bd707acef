"""Running a config: its folder, its checkpoints, its processes and what it prints."""
