"""What all backends share: their interface, groups, generations and handles for work."""
